"""Mean-field variational Bayes, as a model."""

# Each of these registers the variational form of its model.
from latentmix.models.variational import hmm, mixture
from latentmix.models.variational.base import Variational

__all__ = ["Variational", "hmm", "mixture"]

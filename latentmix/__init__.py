"""Latent-variable models on JAX."""

from latentmix.families.gaussian.family import Gaussian, GaussianParams
from latentmix.fitting.fit import fit
from latentmix.fitting.result import Fit
from latentmix.fitting.steps import e_step, m_step
from latentmix.fitting.trouble import FitWarning
from latentmix.methods.em import EM
from latentmix.models.kmeans.model import KMeans, KMeansParams
from latentmix.models.mixture import Mixture, MixtureParams

__all__ = [
    "EM",
    "Fit",
    "FitWarning",
    "Gaussian",
    "GaussianParams",
    "KMeans",
    "KMeansParams",
    "Mixture",
    "MixtureParams",
    "e_step",
    "fit",
    "m_step",
]

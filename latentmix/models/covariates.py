"""What a fitted model remembers of its table of covariates."""

from latentmix.families.base import Emission
from latentmix.families.covariates import Covariates
from latentmix.models.base.model import Model
from latentmix.models.custom.adapter import CustomModel
from latentmix.numerics.pytree import records_in


def n_covariates(model: Model) -> int:
    """The table's width, or zero if the model has not been fitted to one."""
    if isinstance(model, CustomModel):
        return model._covariate_count or 0
    parts = [part for part in records_in(model) if isinstance(part, Emission | Covariates)]
    return max((vars(part).get("_n_covariates") or 0 for part in parts), default=0)

"""The second latent variable of a model that has both a discrete and a continuous one."""

from typing import Any

from jaxtyping import Array, Float

from latentmix.analysis.arguments import check_fit
from latentmix.data.input.groups import lengths_or_groups
from latentmix.data.input.new_rows import NewData
from latentmix.fitting.result.record import Fit
from latentmix.models.autoencoder.model import VAE
from latentmix.models.base.continuous import Normal
from latentmix.models.base.input import with_headers
from latentmix.models.state_space.scoring import StateSpaceInference
from latentmix.numerics.precision import in_own_precision


@in_own_precision
def smoothed_states(
    fit: Fit, x: Any, *, lengths: Any = None, groups: Any = None, covariates: Any = None
) -> Normal:
    """The `mean` (rows, n) and `covariance` (rows, n, n) of each step's state, given its whole sequence.

    For a `SwitchingSSM`, whose `posterior` gives the regimes, they are those of the variational posterior.
    For the other state-space models this is `posterior`.

    Args:
        fit: of a state-space model.
        x, lengths, groups, covariates: as for `Fit.posterior`, in memory.
    """
    check_fit(fit)
    if not has_continuous_state(fit.model):
        raise ValueError(f"smoothed_states is for a state-space model, not {fit.model}; use posterior.")
    return per_step(fit, "states", *fit._checked_steps(x, lengths_or_groups(x, lengths, groups), covariates))


@in_own_precision
def cluster_posterior(fit: Fit, x: Any) -> Float[Array, "rows k"]:
    """The probability of each component of a VAE's mixture prior, for each row.

    It is averaged over the model's `draws` of the row's code, with their importance weights.

    Args:
        fit: of a `VAE` with `latent=Mixture(...)`.
        x: as for `Fit.posterior`.
    """
    check_fit(fit)
    if not isinstance(fit.model, VAE) or fit.model.latent is None:
        raise ValueError(f"cluster_posterior is for a VAE with latent=lm.Mixture(...), not {fit.model}.")
    return fit._in_chunks("_cluster_posterior", NewData(x, None, None))


def has_continuous_state(model: Any) -> bool:
    return isinstance(getattr(model, "_inference", None), StateSpaceInference)


def per_step(fit: Any, member: str, matrix: Any, options: dict[str, Any]) -> Any:
    """A member of `StateSpaceInference`, on what `Fit._checked_steps` gave."""
    return with_headers(fit.model, None)._steps(fit._scoring_params, matrix, **options).per_step(member)

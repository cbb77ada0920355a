"""A flat density, for noise."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.parameters import checked_setting
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel
from latentmix.families.discrete.tallies import Tallies
from latentmix.families.health.collapse import Widths
from latentmix.families.health.degeneracy import Health, Relation
from latentmix.families.profiles import Profile, from_scipy
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import diagonal_matrices, einsum
from latentmix.numerics.pytree import resolved
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE
from latentmix.parameters.fixed import Fixed

# A principal axis is flat if the rows span less than this share of what the columns' ranges allow along it.
_FLAT_SHARE = 1e-4


class UniformParams(NamedTuple):
    """A box for each of k components. The volume is the product of its widths.

    Attributes:
        centres: (k, d).
        widths: (k, d).
    """

    centres: Float[Array, "k d"]
    widths: Float[Array, "k d"]


@final
class Uniform(Emission):
    """Flat noise beside other components, in a `Union` (Banfield and Raftery, 1993).

        p(x) = 1 / volume

    As in mclust, that holds for every row, so that a new outlier is noise however far out it lies. The box in
    the parameters has that volume and the proportions of the data's ranges. It gives the density of a row
    with missing cells, and samples.

    Args:
        volume: by default the smaller of two boxes around the rows, along the columns and along their
            principal axes, which then counts as one parameter. For the latter, a missing cell counts as
            its column's mean.
    """

    volume: Any = None
    _columns: Columns = resolved()
    _box: UniformParams = resolved()

    def __post_init__(self) -> None:
        if self.volume is not None:
            vars(self)["volume"] = checked_setting(self.volume, "volume")

    @property
    def _parameters(self) -> Any:
        return UniformParams(
            Parameter(("k", "columns"), n_free=lambda *_: 0),
            Parameter(("k", "columns"), POSITIVE, lambda *_: int(self.volume is None), self._check_volume),
        )

    def _check_volume(self, widths: Any, path: str) -> None:
        if (
            self.volume is None
            or isinstance(widths, jax.core.Tracer)
            or isinstance(self.volume, jax.core.Tracer)
        ):
            return
        if (abs(np.log(np.asarray(widths, float)).sum(-1) - np.log(float(self.volume))) > 1e-3).any():
            raise ValueError(f"the product of {path} is not volume={float(self.volume):g}; make them agree.")

    def _flat_components(self, k: int) -> np.ndarray:
        return np.ones(k, bool)

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(2 * k * n_columns, 2 * k * n_columns, start_passes=1)

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        low, high = rows.limits()
        logs = jnp.log(jnp.where(columns.constant, 1, high - low))
        log_volume = (
            jnp.minimum(logs.sum(), _log_principal_volume(rows, high - low))
            if self.volume is None
            else jnp.log(jnp.asarray(self.volume, logs.dtype))
        )
        widths = jnp.exp(logs + (log_volume - logs.sum()) / len(logs))
        return self._replace(_columns=columns, _box=UniformParams((low / 2 + high / 2)[None], widths[None]))

    def _neutral_params(self, k: int) -> UniformParams:
        return UniformParams(*(jnp.tile(leaf, (k, 1)) for leaf in self._box))

    def _start_coordinates(self, rows: Rows) -> Array:
        return (rows.x - self._columns.centre[:, None]) / self._columns.spread[:, None]

    def _kernel(self, params: UniformParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        def evaluate(block: Rows) -> Evaluation:
            log_prob = -einsum("kd,dn->kn", jnp.log(params.widths), block.observed)
            return Evaluation(log_prob, lambda resp: Tallies(resp.sum(1), resp.sum(1)))

        return Kernel(evaluate, 2 * len(params.widths), params.widths.shape[1])

    def _update(self, params: UniformParams, statistics: Any, fixed: Fixed, active: Active) -> UniformParams:
        return params

    def _changes(self, old: UniformParams, new: UniformParams, shares: Array) -> list[Change]:
        return []

    def _apply_step(self, params: UniformParams, steps: Steps, fixed: Fixed) -> UniformParams:
        return params

    def _extrapolated(self, params: UniformParams, by: UniformParams) -> UniformParams:
        return params

    def _health(self, params: UniformParams, rows: Array) -> Health:
        variances, zeros = params.widths**2 / 12, jnp.zeros_like(params.widths)

        def relate(hosts: Array) -> Relation:
            return Relation.between_diagonals(
                params.centres - params.centres[hosts], variances, variances[hosts]
            )

        widths = Widths.of(params.centres, variances, variances, zeros, zeros, self._columns)
        return Health(
            relate, zeros.shape[1], 0, widths, zeros, zeros[0] > 0, zeros > 0, is_optional=rows >= 0
        )

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        centres, widths = published
        return [
            Profile(
                "point", centres, lambda i: from_scipy("uniform", (centres - widths / 2)[:, i], widths[:, i])
            )
        ]

    def _sample(self, key: Array, params: UniformParams, labels: Array, covariates: Array | None) -> Array:
        widths = params.widths[labels]
        return params.centres[labels] + widths * jax.random.uniform(
            key, widths.shape, widths.dtype, -0.5, 0.5
        )

    def _fill(self, params: UniformParams, block: Rows, resp: Array) -> Array:
        return einsum("kd,kn->dn", params.centres, resp)

    def _condition(self, params: UniformParams, row: Rows, kept: Array) -> tuple["Uniform", UniformParams]:
        return Uniform(), UniformParams(*(leaf[:, kept] for leaf in params))

    def _moments(self, params: UniformParams) -> tuple[Array, Array]:
        return params.centres, diagonal_matrices(params.widths**2 / 12)


def _log_principal_volume(rows: Data, ranges: Float[Array, "d"]) -> Float[Array, ""]:
    """Of the box along the principal axes. It is infinite if the rows lie in a plane."""
    means, unit = rows.means(), jnp.where(ranges.max() > 0, ranges.max(), 1)

    def centred(part: Rows) -> Array:
        return (part.filled(means[:, None]) - means[:, None]) / unit

    def sums(block: Rows) -> Array:
        x = centred(block)
        return einsum("dn,en->de", x * block.weights[None], x)

    scatter = rows.sum(sums, per_lane=0, shared=3 * len(means))
    axes = jnp.linalg.eigh(jax.lax.stop_gradient(scatter))[1].T

    def outermost(part: Rows, size: int) -> Rows:
        scores = einsum("ed,dn->en", axes, centred(part))
        return part.take(
            jnp.resize(jnp.concatenate([scores.argmin(1), scores.argmax(1)]), (max(size, 2 * len(means)),))
        )

    _, at_hand = rows.mapped(lambda part: part._replace(tracks=None)).digest(lambda _: None, outermost, 1)
    spans = jnp.ptp(einsum("ed,dn->en", axes, centred(at_hand)), axis=1) * unit
    is_sound = (spans > _FLAT_SHARE * einsum("ed,d->e", jnp.abs(axes), ranges)).all()
    return jnp.where(is_sound, jnp.log(jnp.where(is_sound, spans, 1)).sum(), jnp.inf)

"""Make a user's three methods into all that a model asks of a family."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.arrays import numeric_array
from latentmix.data.columns import Columns
from latentmix.data.findings import Inspection
from latentmix.data.fixed import Fixed, path_text
from latentmix.data.header import Takes
from latentmix.data.rows import Data, Rows, representatives
from latentmix.data.survey import Violation
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.custom.domains import DOMAINS, Domain
from latentmix.families.custom.family import Family
from latentmix.families.degeneracy import Portrait
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import inner, tiny
from latentmix.numerics.pytree import resolved

_PROBE_ROWS = 32
# Guesses at what `log_prob` needs for one cell under one component.
_OPERATIONS, _TEMPORARIES = 64, 8


class _Working(NamedTuple):
    values: Any
    units: Any
    """For each value, the scale of its coordinates. It is zero until they have been calibrated."""
    signatures: Float[Array, "#k probe_rows"]
    """Log-densities of a few rows, by which identical components are known."""


class _Counts(NamedTuple):
    counts: Float[Array, "k"]


@final
class Custom(Emission):
    definition: Family
    _n_columns: int | None = resolved(is_static=True)
    _n_covariates: int | None = resolved(is_static=True)
    _n_free: tuple[tuple[str, int], ...] = resolved(is_static=True)
    _columns: Columns = resolved()
    _neutral: _Working = resolved()

    def __repr__(self) -> str:
        return repr(self.definition)

    def __getattr__(self, name: str) -> Any:
        """In a model, this stands where the user put their family."""
        if name.startswith("_") or name == "definition":
            raise AttributeError(name)
        return getattr(self.definition, name)

    @property
    def _has_update(self) -> bool:
        return False

    @property
    def _uses_covariates(self) -> bool:
        return self.definition.takes_covariates

    def _covariate_width(self, params: Any) -> int | None:
        return self._n_covariates

    def _width(self, params: Any) -> int:
        assert self._n_columns is not None
        return self._n_columns

    def _parameter_counts(self, k: Any, n_columns: int) -> dict[str, Any]:
        return dict(self._n_free)

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(_TEMPORARIES * k * n_columns, _OPERATIONS * k * n_columns, start_passes=1)

    def _as_params(self, params: Any, k: int, path: str) -> tuple[Any, int | None]:
        names, structure = self._names(params)
        values = [numeric_array(value, path) for value in structure.flatten_up_to(params)]
        for (at, name), value in zip(names, values, strict=True):
            axes = DOMAINS[name].axes
            if value.ndim < axes or len(set(value.shape[value.ndim - axes :])) > 1:
                raise ValueError(f"{path}.{path_text(at)} has shape {value.shape}, so it is no {name!r}.")
        return structure.unflatten(values), self._n_columns

    def _check_values(self, params: Any, path: str) -> None:
        for at, domain, value in self._described(params):
            domain.check(value, f"{path}.{at}")

    def _takes(self, n_columns: int) -> list[Takes]:
        return [Takes.ORDERED] * n_columns

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.UNKNOWN] * n_columns

    def _violations(self, x: Any) -> list[Violation]:
        rule = (
            f"{self._name} cannot take missing cells, so drop such rows, or handle them and set takes_missing"
        )
        return [] if self.definition.takes_missing else [Violation(x != x, rule)]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        n_covariates = data.given.covariates.shape[1] if self._uses_covariates else 0
        return self._replace(_n_columns=len(data.columns), _n_covariates=n_covariates)

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        few = jax.lax.stop_gradient(rows.outline.take(representatives(rows.outline.weights, _PROBE_ROWS)))
        values = self._init(jax.random.key(0), few, jnp.ones((k, _PROBE_ROWS), few.x.dtype))
        shape = jax.eval_shape(self._log_prob, values, few).shape
        if shape[0] != k:
            raise ValueError(f"{self._name}.log_prob must give shape (rows, {k}), not (rows, {shape[0]}).")
        n_free = tuple((at, domain.n_free(value.shape)) for at, domain, value in self._described(values))
        neutral = self._to_working(values)._replace(signatures=jnp.zeros(shape, few.x.dtype))
        return self._replace(_columns=columns, _neutral=neutral, _n_free=n_free)

    def _to_working(self, params: Any) -> _Working:
        signatures = None
        if self._neutral is not None:
            signatures = self._neutral.signatures
            given, expected = (jax.tree.map(jnp.shape, tree) for tree in (params, self._neutral.values))
            if given != expected:
                raise ValueError(
                    f"the parameters of {self._name} must have the shapes {expected}, not {given}."
                )
        return _Working(params, jax.tree.map(jnp.zeros_like, params), signatures)

    def _publish(self, params: _Working) -> Any:
        return params.values

    def _neutral_params(self, k: int) -> _Working:
        return self._neutral

    def _start_coordinates(self, rows: Rows) -> Array:
        return (rows.x - self._columns.centre[:, None]) / self._columns.spread[:, None]

    def _seed(self, key: Array, params: _Working, rows: Rows, resp: Array, fixed: Fixed) -> _Working:
        return params._replace(values=fixed.restore(params.values, self._init(key, rows, resp)))

    def _kernel(self, params: _Working, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        def evaluate(block: Rows) -> Evaluation:
            return Evaluation(self._log_prob(params.values, block), lambda resp: _Counts(resp.sum(1)))

        size = sum(value.size for value in jax.tree.leaves(params.values))
        return Kernel(evaluate, _TEMPORARIES * max(size, 1), 0)

    def _update(self, params: _Working, statistics: _Counts, fixed: Fixed, active: Active) -> _Working:
        return params

    def _log_prior(self, params: _Working, active: Active) -> Array:
        return jnp.sum(jnp.asarray(self.definition.log_prior(params.values), params.signatures.dtype))

    def _changes(self, old: _Working, new: _Working, shares: Array) -> list[Change]:
        return []

    def _moved(self, params: _Working, steps: Steps, fixed: Fixed) -> _Working:
        moves = zip(self._described(params.values), jax.tree.leaves(params.units), strict=True)
        values = [
            value if at in fixed else domain.moved(value, units * steps.cursor.take(*value.shape))
            for (at, domain, value), units in moves
        ]
        return params._replace(values=_like(params.values, values))

    def _entered(self, params: _Working, fixed: Fixed) -> _Working:
        values = [v if at in fixed else domain.inside(v) for at, domain, v in self._described(params.values)]
        return params._replace(values=_like(params.values, values))

    def _calibrated(self, params: _Working, rows: Rows, resp: Array) -> _Working:
        """The scale of a coordinate comes from the mean square of the rows' gradients along it."""
        frozen, values = jax.lax.stop_gradient((self, params.values))
        described = self._described(values)

        def score(steps: list[Array], row: Rows, roots: Array) -> Array:
            moved = [
                domain.moved(value, step) for (_, domain, value), step in zip(described, steps, strict=True)
            ]
            log_prob = frozen._log_prob(_like(values, moved), jax.tree.map(lambda leaf: leaf[..., None], row))
            return jnp.where(roots > 0, roots * log_prob[:, 0], 0).sum()

        def on_block(block: Rows, resp: Array) -> list[Array]:
            origin = [jnp.zeros_like(value) for _, _, value in described]
            slopes = jax.vmap(jax.grad(score), (None, -1, -1), -1)(origin, block, jnp.sqrt(resp))
            shares = block.weights * (len(resp) / rows.weights.sum())
            return [inner(slope**2, jnp.broadcast_to(shares, slope.shape), -1) for slope in slopes]

        information = rows.sum(on_block, resp, per_lane=self._kernel(params, False, 0).per_lane)
        units = [
            _step_unit(total, old, domain)
            for total, old, (_, domain, _) in zip(
                information, jax.tree.leaves(params.units), described, strict=True
            )
        ]
        signatures = frozen._log_prob(values, rows.take(representatives(rows.weights, _PROBE_ROWS)))
        return _Working(params.values, _like(values, units), signatures)

    def _portrait(self, params: _Working, rows: Array) -> Portrait:
        def divergence(hosts: Array) -> Array:
            own, others = params.signatures, params.signatures[hosts]
            return jnp.minimum(jnp.where(own == others, 0, own - others) ** 2, 1e6).mean(1)

        return Portrait.of_bounded(divergence, len(rows), self._columns)

    def _sample(self, key: Array, params: _Working, labels: Array, covariates: Array | None) -> Array:
        extra = {"covariates": covariates} if self._uses_covariates else {}
        rows = jnp.asarray(self.definition.sample(key, params.values, labels, **extra))
        return (rows[:, None] if rows.ndim == 1 else rows).astype(jax.tree.leaves(params.values)[0].dtype)

    def _fill(self, params: _Working, block: Rows, resp: Array) -> Array:
        if not self.definition.takes_missing:
            return block.x
        guesses = self.definition.impute(params.values, block.x.T, resp.T, **self._extra(block))
        return jnp.asarray(guesses, block.x.dtype).T

    @property
    def _name(self) -> str:
        return type(self.definition).__name__

    def _extra(self, rows: Rows) -> dict[str, Any]:
        return (
            {"covariates": rows.covariates.T} if self._uses_covariates and rows.covariates is not None else {}
        )

    @jax.default_matmul_precision("highest")
    def _init(self, key: Array, rows: Rows, resp: Array) -> Any:
        values = self.definition.init(key, rows.x.T, resp.T, **self._extra(rows))
        values = self._as_params(values, len(resp), f"{self._name}.init(...)")[0]
        return jax.tree.map(lambda value: jnp.asarray(value, rows.x.dtype), values)

    @jax.default_matmul_precision("highest")
    def _log_prob(self, values: Any, block: Rows) -> Float[Array, "k rows"]:
        log_prob = jnp.asarray(
            self.definition.log_prob(values, block.x.T, **self._extra(block)), block.x.dtype
        )
        if log_prob.ndim != 2 or len(log_prob) != len(block.weights):
            raise ValueError(
                f"{self._name}.log_prob must give shape (rows, k), but gave {log_prob.shape} for "
                f"{len(block.weights)} row(s); sum it over the columns."
            )
        return log_prob.T

    def _names(self, params: Any) -> tuple[list[tuple[Any, str]], Any]:
        """The name of each parameter's domain, by its path."""
        names, structure = jax.tree.flatten_with_path(self.definition.constraints(params))
        for at, name in names:
            if not isinstance(name, str) or name not in DOMAINS:
                raise ValueError(
                    f"{self._name}.constraints gives {name!r:.60} for {path_text(at)!r}; "
                    f"choose from {list(DOMAINS)}."
                )
        given: Any = jax.tree.structure(params, is_leaf=_is_numbers)
        if given != structure or not names:
            raise ValueError(
                f"{self._name}.constraints must be a tree like the parameters, {given}, not {structure}."
            )
        return names, structure

    def _described(self, values: Any) -> list[tuple[str, Domain, Array]]:
        pairs = zip(self._names(values)[0], jax.tree.leaves(values), strict=True)
        return [(path_text(at), DOMAINS[name], value) for (at, name), value in pairs]


def adapted(family: Any) -> Any:
    """A user's family in its adapter, and anything else as it is."""
    return Custom(family) if isinstance(family, Family) and not isinstance(family, Emission) else family


# The library's families count as instances of the public base.
Family.register(Emission)  # type: ignore[type-abstract]


def _is_numbers(node: Any) -> bool:
    """Whether this is an array written as nested lists."""
    return isinstance(node, list) and all(isinstance(item, int | float) or _is_numbers(item) for item in node)


def _like(tree: Any, leaves: list[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _step_unit(information: Array, old: Array, domain: Domain) -> Array:
    # Entries that a domain ties together share a scale, or its redundant direction would not be flat.
    information = information.mean(tuple(range(-domain.axes, 0)), keepdims=True) + jnp.zeros_like(old)
    informed = (information > tiny(information)) & jnp.isfinite(information)
    new = jnp.where(informed, jax.lax.rsqrt(information), jnp.where(old > 0, old, 1))
    # Where the density flattens out, the scale would otherwise grow faster than the steps can follow.
    return jnp.minimum(
        new, jnp.where(old > 0, jnp.minimum(2 * old, domain.longest_unit), domain.longest_unit)
    )

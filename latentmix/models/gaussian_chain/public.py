"""Kalman inference on bare arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.input.arrays import (
    as_matrix,
    cast,
    checked_count,
    checked_key,
    numeric_array,
    working_dtype,
)
from latentmix.data.input.groups import Groups, in_units, lengths_or_groups
from latentmix.data.input.observations import X64_REMEDY
from latentmix.data.input.parameters import check_covariances, finite_values, parameter_array
from latentmix.data.input.sequences import checked_lengths, end_to_end
from latentmix.data.layout.timeline import Layout, Timeline
from latentmix.families.gaussian.structure import LOG_ROOT_2PI
from latentmix.models.base.continuous import Normal
from latentmix.models.base.sequential import MOST_RESULTS, checked_parallel
from latentmix.models.gaussian_chain import inference
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.inference import StateMoments
from latentmix.models.gaussian_chain.roots import Matrices, Rooted, apply, compose, identity, where_tracks
from latentmix.models.gaussian_chain.steps import Evidence, Transition
from latentmix.numerics import linalg
from latentmix.numerics.batching import (
    is_traced,
    is_tracing,
    namespace,
    suits_numpy,
    to_host,
    trimmed,
    without_compiling,
)
from latentmix.numerics.compiling import compiled
from latentmix.numerics.precision import in_precision
from latentmix.numerics.pytree import Record, static
from latentmix.numerics.reducing import total

# A root's square is within this share of each variance, unless the matrix is indefinite.
_ROOT_ERROR = 1e-2
# Float32 must hold x to this share of its noise's standard deviation.
_MOST_ROUNDING = 1e-2


class _Matrices(NamedTuple):
    """Each is for every step, or has a leading axis of rows."""

    transition_matrix: Any
    transition_covariance: Any
    transition_offset: Any
    matrix: Any
    covariance: Any


@final
class GaussianChain(Record):
    """The chain of a state-space model alone, for Gaussian evidence from anywhere, such as a neural network.

        z[0] ~ N(initial_mean, initial_covariance)
        z[t] ~ N(transition_matrix[t] @ z[t - 1] + transition_offset[t], transition_covariance[t])
        x[t] ~ N(matrix[t] @ z[t], covariance[t])

    Each method takes the evidence: `x`, (rows, d) with NaN in missing cells; `matrix`, (d, n); and
    `covariance`, (d, d) and positive definite. Both of those default to the identity. `x` is one sequence, a
    list of them, or several end to end with `lengths`. Any array that has [t] above may have a leading axis
    of rows. All methods work under `jit`, `vmap` and `grad`, where a value that would be refused gives NaN.
    If float32 cannot resolve `x`, the results are NumPy arrays in float64, or under those an error.

    The filter and the smoother are in square-root form (Kalman, 1960; Rauch, Tung and Striebel, 1965).

    Args:
        initial_mean: (n,).
        initial_covariance: (n, n), which may be singular.
        transition_matrix: (n, n) or (rows, n, n). That of a sequence's first step is not used.
        transition_covariance: likewise. It may be singular.
        transition_offset: (n,) or (rows, n); by default zero.
        diffuse: True, or a flag for each entry, for a first state with a flat density of one. Its rows and
            columns of `initial_covariance` are then not used.
        parallel: whether to cut long sequences and run the pieces at once, by an associative scan.
            None chooses by the sizes and the device. The results are the same, up to rounding.

    Example:
        >>> import latentmix as lm
        >>> constant = lm.GaussianChain([0.0], [[0.0]], [[1.0]], [[0.0]], diffuse=True)
        >>> constant.filter([2.0, 4.0, 9.0]).mean[:, 0].round(2).tolist()
        [2.0, 3.0, 5.0]
    """

    initial_mean: Any
    initial_covariance: Any
    transition_matrix: Any
    transition_covariance: Any
    transition_offset: Any = None
    diffuse: Any = static(default=False)
    parallel: bool | None = static(default=None)

    def __post_init__(self) -> None:
        mean = parameter_array(self.initial_mean, ("n",), "initial_mean")
        n, offset = len(mean), self.transition_offset
        arrays = {
            "initial_mean": mean,
            "initial_covariance": parameter_array(self.initial_covariance, (n, n), "initial_covariance"),
            "transition_matrix": _by_step(self.transition_matrix, (n, n), "transition_matrix"),
            "transition_covariance": _by_step(self.transition_covariance, (n, n), "transition_covariance"),
            "transition_offset": _by_step(
                np.zeros(n) if offset is None else offset, (n,), "transition_offset"
            ),
        }
        finite_values(mean, "initial_mean")
        check_covariances(arrays["initial_covariance"], "initial_covariance")
        flags = np.asarray(self.diffuse)
        if flags.dtype != bool or flags.shape not in ((), (n,)):
            raise TypeError(f"diffuse must be True, False or {n} flag(s), not {self.diffuse!r:.60}.")
        # JAX reads its arguments after a call has returned, when the caller may have changed them.
        vars(self).update({name: array.copy() for name, array in arrays.items()})
        diffuse = tuple(np.broadcast_to(flags, n).tolist()) if flags.any() else False
        vars(self).update(diffuse=diffuse, parallel=checked_parallel(self.parallel))

    def log_prob(
        self, x: Any, matrix: Any = None, covariance: Any = None, *, lengths: Any = None, groups: Any = None
    ) -> Float[Array, "sequences"]:
        """The log-normalizer: the log-density of each sequence's observed cells."""
        steps = self._steps(x, matrix, covariance, lengths_or_groups(x, lengths, groups))
        return trimmed(steps.infer(inference.log_prob), steps.n_sequences)

    def filter(
        self, x: Any, matrix: Any = None, covariance: Any = None, *, lengths: Any = None, groups: Any = None
    ) -> Normal:
        """The state's `mean` and `covariance` at each step, given that step and those before it."""
        steps = self._steps(x, matrix, covariance, lengths_or_groups(x, lengths, groups))
        return steps.per_step(inference.filtered)

    def posterior(
        self, x: Any, matrix: Any = None, covariance: Any = None, *, lengths: Any = None, groups: Any = None
    ) -> Normal:
        """The state's `mean` and `covariance` at each step, given its whole sequence."""
        return Normal(*self.moments(x, matrix, covariance, lengths=lengths, groups=groups)[:2])

    def moments(
        self, x: Any, matrix: Any = None, covariance: Any = None, *, lengths: Any = None, groups: Any = None
    ) -> StateMoments:
        """The posterior's `mean` and `covariance`, and `lag_one`: at [t], Cov(z[t], z[t - 1]), or zeros."""
        steps = self._steps(x, matrix, covariance, lengths_or_groups(x, lengths, groups))
        return steps.per_step(inference.moments)

    def sample_posterior(
        self,
        key: Array,
        x: Any,
        n: int,
        matrix: Any = None,
        covariance: Any = None,
        *,
        lengths: Any = None,
        groups: Any = None,
    ) -> Float[Array, "n rows state"]:
        """`n` paths, drawn given the evidence. Where `x` is all NaN, they are drawn from the chain itself."""
        steps = self._steps(x, matrix, covariance, lengths_or_groups(x, lengths, groups))
        n = checked_count(n, "the number of draws", 1, max(MOST_RESULTS // len(steps.layout.timeline.x), 1))
        paths = steps.infer(inference.sample_posterior, checked_key(key), sizes=(n,))
        return without_compiling(lambda padded: padded[:, steps.places], paths)

    def _steps(self, x: Any, matrix: Any, covariance: Any, lengths: Any) -> "_Steps":
        x, given = end_to_end(x, lengths)
        x = as_matrix(x)
        x = np.asarray(x) if suits_numpy(x) else x
        (rows, d), n, dtype = x.shape, len(self.initial_mean), working_dtype(x)
        if not is_traced(x) and np.isinf(x).any():
            raise ValueError("x has an infinite value; replace it, with NaN if it is missing.")
        if matrix is None and d != n:
            raise ValueError(f"x has {d} column(s) and the state has {n}; pass a matrix of shape ({d}, {n}).")
        matrices = _Matrices(
            self.transition_matrix,
            self.transition_covariance,
            self.transition_offset,
            _by_step(np.eye(n) if matrix is None else matrix, (d, n), "matrix"),
            _by_step(np.eye(d) if covariance is None else covariance, (d, d), "covariance"),
        )
        lengths, shapes = checked_lengths(given, rows), _shapes(n, d)
        _check_values(matrices, shapes, x, given, lengths)
        first = self.initial_mean, self.initial_covariance
        if dtype != np.float64 and not is_traced(x) and _needs_float64(x, matrices.covariance):
            if is_tracing((self, matrices, lengths)):
                raise ValueError(
                    "float32 cannot resolve x, and under jit, vmap or grad the chain cannot choose float64; "
                    f"subtract an offset from x, or {X64_REMEDY}."
                )
            dtype, (first, matrices) = np.dtype(np.float64), to_host((first, matrices))
        varying, constant = [], []
        for array, shape in zip(matrices, shapes, strict=True):
            array, varies = cast(array, dtype), array.ndim > len(shape)
            varying += [array.reshape(rows, -1)] if varies else []
            constant.append(None if varies else array)
        by_step = namespace(varying).concatenate(varying, 1) if varying else None
        x, by_step = in_units(given, (cast(x, dtype), by_step))
        layout = Layout.of(
            partial(Timeline.of, x, by_step, lengths),
            inference.scan_costs(n, 1, self.parallel),
            lambda: self.parallel is None and inference.grows_too_fast_to_cut(self.transition_matrix, rows),
        )
        first = cast(first[0], dtype), cast(first[1], dtype)
        places = given.places if isinstance(given, Groups) else slice(rows)
        return _Steps(first, self.diffuse, _Matrices(*constant), layout, places, len(lengths))


class _Steps(NamedTuple):
    """The checked arguments of a method. The matrices that vary are the timeline's covariates."""

    first: tuple[Any, Any]
    diffuse: Any
    constant: _Matrices
    layout: Layout
    places: Any
    n_sequences: int

    def infer(self, function: Callable[..., Any], *keys: Array, sizes: tuple[int, ...] = ()) -> Any:
        arguments = function, sizes, self.diffuse, self.first, self.constant
        run = partial(self.layout.run, lambda timeline: _infer(*arguments, timeline, *keys))
        return in_precision(self.layout.timeline.x.dtype, run)

    def per_step(self, function: Callable[..., Any]) -> Any:
        return jax.tree.map(
            lambda leaf: without_compiling(lambda own: own[self.places], leaf), self.infer(function)
        )


@np.errstate(over="ignore")
def _needs_float64(x: Any, covariance: Any) -> bool:
    """Whether float32 would round `x` by much of its noise, as at a large offset."""
    rounding = np.abs(np.asarray(x, float) - np.asarray(x, np.float32))
    if is_traced(covariance):
        # The changes from step to step are at least as large as the noise. Constant columns tell nothing.
        changes = [np.diff(column[~np.isnan(column)]) for column in np.asarray(x, float).T]
        variances = np.array([np.mean(own**2) if own.any() else np.inf for own in changes])
    else:
        variances = np.diagonal(np.asarray(covariance), 0, -2, -1)
    return bool((rounding**2 > _MOST_ROUNDING**2 * variances).any())


def _shapes(n: int, d: int) -> _Matrices:
    return _Matrices((n, n), (n, n), (n,), (d, n), (d, d))


def _placeholder(shape: tuple[int, ...]) -> np.ndarray:
    """A valid value for a step that does not use its own."""
    return np.eye(shape[0], shape[1]) if len(shape) == 2 else np.zeros(shape)


def _by_step(value: Any, shape: tuple[int, ...], name: str) -> Any:
    array = numeric_array(value, name)
    return parameter_array(array, ("rows", *shape) if array.ndim > len(shape) else shape, name)


def _check_values(matrices: _Matrices, shapes: _Matrices, x: Any, given: Any, lengths: Any) -> None:
    """Those of a step that does not use them may be anything."""
    for name, array, shape in zip(_Matrices._fields, matrices, shapes, strict=True):
        if array.ndim > len(shape):
            if len(array) != len(x):
                raise ValueError(
                    f"{name} is for {len(array)} step(s), but x has {len(x)} row(s); "
                    "give one for each, the first step's too."
                )
            if is_traced((array, x, lengths)):
                continue
            is_used = ~np.isnan(np.asarray(x, float)).all(1)
            if name.startswith("transition"):
                firsts = given.first_rows if isinstance(given, Groups) else np.cumsum(lengths) - lengths
                is_used = ~np.isin(np.arange(len(x)), firsts)
            array = np.asarray(array).copy()
            array[~is_used] = _placeholder(shape)
        finite_values(array, name)
        if name.endswith("covariance"):
            check_covariances(array, name, is_definite=name == "covariance")


@compiled("function", "sizes", "diffuse")
def _infer(
    function: Callable[..., Any],
    sizes: tuple[int, ...],
    diffuse: Any,
    first: tuple[Array, Array],
    constant: _Matrices,
    timeline: Timeline,
    *keys: Array,
) -> Any:
    x, tracks, n, taken = timeline.x.T, timeline.tracks, len(first[0]), 0
    is_seen, arrays = (tracks.weights > 0) & ~jnp.isnan(x).all(0), []
    for name, array, shape in zip(_Matrices._fields, constant, _shapes(n, len(x)), strict=True):
        if array is None:
            assert timeline.covariates is not None
            columns = timeline.covariates.T[taken : (taken := taken + math.prod(shape))]
            is_used = ~tracks.starts if name.startswith("transition") else is_seen
            unused = jnp.asarray(_placeholder(shape), x.dtype)
            arrays.append(where_tracks(is_used, columns.reshape(*shape, -1), unused[..., None]))
        else:
            arrays.append(array[..., None])
    transition_matrix, transition_covariance, offset, matrix, covariance = arrays
    transition = Transition(transition_matrix, Rooted(offset, _roots(transition_covariance)))
    evidence = _whitened(x, matrix, covariance, is_seen, timeline.gaps > 0)
    chain = Chain.of(_first_state(*first, diffuse), transition, evidence, is_seen, tracks)
    return function(chain, timeline, *keys, *sizes)


def _first_state(mean: Array, covariance: Array, diffuse: Any) -> Rooted:
    if not diffuse:
        return Rooted(mean[:, None], _roots(covariance[:, :, None]))
    flags = np.array(diffuse)
    covariance = jnp.where(flags[None] | flags[:, None], jnp.eye(len(flags), dtype=mean.dtype), covariance)
    return Rooted(mean[:, None], _roots(covariance[:, :, None]), jnp.asarray(flags)[:, None])


def _roots(covariances: Matrices) -> Matrices:
    """NaN for a matrix that is no covariance, as traced input escapes the checks."""
    matrices = jnp.moveaxis(covariances, -1, 0)
    roots, variances = linalg.semidefinite_roots(matrices), linalg.diagonal(matrices)
    is_valid = (jnp.abs((roots**2).sum(2) - variances) <= _ROOT_ERROR * variances).all(1)
    return jnp.moveaxis(roots * jnp.where(is_valid, 1, jnp.nan)[:, None, None], 0, -1)


def _whitened(x: Array, matrix: Matrices, covariance: Matrices, is_seen: Array, has_gaps: bool) -> Evidence:
    """A missing cell becomes an independent one that says nothing of the state."""
    unit, is_observed = identity(len(x), x.dtype), ~jnp.isnan(x) & is_seen[None]
    n_observed: Any = len(x)
    if has_gaps:
        covariance = jnp.where(is_observed[None] & is_observed[:, None], covariance, unit)
        matrix, n_observed = jnp.where(is_observed[:, None], matrix, 0), is_observed.sum(0).astype(x.dtype)
    whitener = jnp.moveaxis(linalg.invert_lower(jnp.moveaxis(_roots(covariance), -1, 0)), 0, -1)
    log_scale = total(jnp.log(total(unit * whitener))) - n_observed * LOG_ROOT_2PI
    return Evidence(compose(whitener, matrix), apply(whitener, jnp.where(is_observed, x, 0)), log_scale)

"""The entry point."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal

from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike

from latentmix.data.distributed.sources import replayable
from latentmix.data.input.arrays import checked_key
from latentmix.data.input.groups import with_unit_weights
from latentmix.fitting.driver import quiet_fit
from latentmix.fitting.gradients.differentiation import with_derivatives
from latentmix.fitting.inputs import checked_model
from latentmix.fitting.placement import chosen_mesh
from latentmix.fitting.request import Request
from latentmix.fitting.result.messages import warn
from latentmix.fitting.result.record import Fit
from latentmix.fitting.states.state import State
from latentmix.methods.base import Method
from latentmix.models.base.model import Model
from latentmix.numerics.batching import is_traced, is_tracing
from latentmix.numerics.meshes import apart_from_context
from latentmix.numerics.precision import on_device


def fit(
    key: Array,
    model: Model,
    x: Any,
    *,
    method: Method | None = None,
    restarts: int | Literal["auto"] = "auto",
    init: Any = None,
    init_labels: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    weighting: Literal["auto", "counts", "relative"] = "auto",
    lengths: ArrayLike | None = None,
    groups: Any = None,
    labels: ArrayLike | None = None,
    covariates: Any = None,
    fixed: Iterable[str] = (),
    max_iter: int = 1000,
    tol: float | None = None,
    stop_on: Literal["objective", "parameters"] = "objective",
    mesh: Mesh | None = None,
    shard: Literal["rows", "restarts"] = "rows",
    resume: State | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a model from several starts, and return the best result that has no spurious component.

    This is a pure function of its arguments. It also works under `jit` and `vmap`, where it cannot
    raise or warn about values and reports through `Fit.diagnostics` alone. Under `grad` and `jvp` it
    gives the derivatives of the optimum in `x`, `weights`, `covariates`, the model's numeric settings
    and the `fixed` part of `init`, or NaN if the fit stopped short of it. With `tol=0` and one start it
    gives those of its `max_iter` steps of EM instead, in all of `init`.

    Args:
        key: a JAX PRNG key. The same key gives the same fit.
        model: such as `Mixture(Gaussian("full"), k=3)` or `KMeans(k=3)`.
        x: (rows, columns), or 1-D for one column, with NaN in missing cells. The fit is in float32,
            unless `x` has more digits and either needs them or x64 is on. A model of sequences also
            takes a list of those. `KMeans`, `LDA` and some mixtures take a SciPy sparse matrix.
            An array on disk, or chunks that can be replayed, are streamed. A sharded array stays so.
        method: `AcceleratedEM()`, `EM()`, `GeneralizedEM(optimizer)`, `Gradient(optimizer)` or
            `MinibatchEM(batch_size)`. None chooses the first of these that the model can take.
        restarts: "auto" searches, by many short runs and then moves from the best, for as long as
            those gain. An integer runs that many starts to the end.
        init: parameters to start one run from. With `fixed`, further restarts redraw the free ones.
        init_labels: (rows,) or a partition into 0, ..., k - 1 to start one run from.
        weights: (rows,) a weight of 2 counts a row twice, and a row of weight zero is absent,
            whatever it holds. A model of sequences takes one for each sequence.
        weighting: "counts" takes a unit of weight as a row. "relative" takes the weights to stand for
            sum(w)**2 / sum(w**2) rows in criteria, priors and errors, so that their scale changes nothing.
            "auto" takes whole numbers as counts, and any others as relative.
        lengths: (sequences,) for a model of sequences, when `x` holds several end to end.
        groups: (rows,) ids, which may be text and in any order. In a mixture, the rows of a group share one
            component. For a model of sequences, they are one sequence. A group has one weight.
        labels: (rows,) each row's known component, or -1; or its class by name, or a missing value.
            The likelihood is then that of the rows and their known labels together.
        covariates: (rows, p) or (rows,), for a `Regression`, `weights_on` or `transitions_on`. Text and
            categorical columns are treatment-coded.
        fixed: paths of parameters to hold at their value in `init`, such as "components.means".
        max_iter: the most steps that a start may take.
        tol: the threshold for `stop_on`; by default 1e-6 for the objective and 1e-4 for the
            parameters, and in minibatches, or for LDA, a VAE or a flow, 1e-3 and 1e-2.
            By default a large fit with many components also stops once it is level.
            Zero runs exactly `max_iter` steps.
        stop_on: "objective" stops when the estimated gain still to come, per unit weight, is under
            `tol`; for k-means, relative to the inertia. "parameters" stops when no parameter moves
            by `tol` in a step: means in standard deviations, weights and scales relatively.
        mesh: the devices to spread the fit over. If they belong to several processes, each calls `fit`.
        shard: "rows" gives each device some rows, and each process passes its own. "restarts" gives each
            device all the rows and some of the starts.
        resume: a state of this same fit to go on from, out of `iterate` or an exception's `state`.
        progress: whether to show a bar. None shows one for a long fit in a terminal or a notebook.

    Raises:
        ValueError, TypeError: on bad input, naming the argument and the remedy.

    Warns:
        FitWarning: if the fit did not converge, something in it degenerated, or one start alone found it.

    Example:
        >>> import jax, latentmix as lm
        >>> x = jax.random.normal(jax.random.key(1), (200, 2)).at[:50].add(8.0)
        >>> fit = lm.fit(jax.random.key(0), lm.Mixture(lm.Gaussian("full"), k=2), x)
        >>> sorted(round(weight, 2) for weight in fit.params.weights.tolist())
        [0.25, 0.75]
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    model = checked_model(model)
    # A derivative reads the request again, which would find an iterator empty.
    fixed = list(fixed) if isinstance(fixed, Iterator) else fixed
    request = Request(
        key=checked_key(key),
        model=model,
        x=replayable(x),
        weights=weights,
        weighting=weighting,
        lengths=lengths,
        labels=labels,
        covariates=covariates,
        init=init,
        init_labels=init_labels,
        fixed=fixed,
        method=method,
        restarts=restarts,
        max_iter=max_iter,
        tol=tol,
        stop_on=stop_on,
        mesh=chosen_mesh(model, x, mesh),
        shard=shard,
        resume=resume,
        progress=progress,
    ).with_lists()
    request = request._replace(keeps_type=is_tracing(request))
    return apart_from_context(partial(with_derivatives, _fit_and_warn), request)


def _fit_and_warn(request: Request) -> Fit:
    result, messages = quiet_fit(request)
    warn(messages, stacklevel=5)
    return result if is_traced(result) else on_device(result)

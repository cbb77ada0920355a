"""Fit many models to the same data, and choose one."""

import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Array

from latentmix.analysis.arguments import concrete_key
from latentmix.analysis.criteria import CRITERIA, Criterion, Trial, draw_folds
from latentmix.analysis.dataset import (
    Dataset,
    check_comparable,
    check_refittable,
    on_same_steps,
)
from latentmix.analysis.reports.contingency import n_patterns, pattern_indices
from latentmix.analysis.reports.indices import criteria, entropy_indices
from latentmix.analysis.table import Table
from latentmix.data.frames.reading import check_aligned
from latentmix.data.input.arrays import checked_choice, checked_count
from latentmix.data.input.groups import with_unit_weights
from latentmix.fitting.checks import checked_method
from latentmix.fitting.driver import quiet_fit
from latentmix.fitting.inputs import checked_inputs, checked_model
from latentmix.fitting.request import Request
from latentmix.fitting.result.messages import Message, warn
from latentmix.fitting.result.record import Fit
from latentmix.fitting.result.report import Result
from latentmix.fitting.search.sharing import can_be_padded, shared_form
from latentmix.methods.base import Method
from latentmix.models.base.model import Model, is_exchangeable, n_used, sharing_of
from latentmix.numerics.compiling import among_threads
from latentmix.numerics.precision import on_device
from latentmix.numerics.programs import threads
from latentmix.numerics.programs.keys import host_generator
from latentmix.numerics.programs.waiting import Status, waiting
from latentmix.numerics.pytree import fingerprint

_MOST_MODELS, _MOST_FOLDS, _MOST_THREADS = 10_000, 1000, 4
# Past this much wasted arithmetic in a pass, padding costs more than compiling.
_PADDING_OPERATIONS = 2**26
# The rounds of short search that are divided among the models, and how many of the best models then get the
# full search that `fit` would run.
_SHARED_ROUNDS, _LEADERS = 64, 3
_SMALL_CELLS = 2**20
# G² and X² say nothing of a table of patterns that is sparser than this.
_PATTERNS_PER_ROW = 10
_INDICES = "aic", "bic", "caic", "adjusted_bic", "icl", "relative_entropy", "g_squared", "chi_squared", "df"
_DEGENERATE = "spurious", "empty", "duplicate"


@dataclass(frozen=True, repr=False, eq=False)
class Selection:
    """The result of `select`.

    Attributes:
        best: the chosen fit.
        table: a row for each model, in the order of k, with its `rank`. It prints, and has `to_frame()`.
        fits: each model's fit, in the order given, or None where it failed.
    """

    best: Fit
    table: Table
    fits: list[Fit | None]

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


class _Entry(NamedTuple):
    fit: Fit | None
    messages: list[Message]
    loss: float
    """The score, with the sign that makes lower better."""
    error: ValueError | None = None
    indices: Mapping[str, Any] = MappingProxyType({})

    @property
    def flaws(self) -> list[str]:
        """What makes its score meaningless."""
        if self.fit is None:
            return [f"failed: {self.error}"]
        if self.fit.diagnostics.non_finite or not np.isfinite(self.loss):
            return ["not finite"]
        return [flag for flag in _DEGENERATE if np.any(getattr(self.fit.diagnostics, flag))]

    @property
    def rank(self) -> tuple[bool, bool, float]:
        return not np.isfinite(self.loss), bool(self.flaws), np.nan_to_num(self.loss)

    @property
    def status(self) -> str:
        if self.flaws or self.fit is None:
            return ", ".join(self.flaws)
        notes = {"not converged": not self.fit.converged}
        notes |= {flag: getattr(self.fit.diagnostics, flag).any() for flag in ("collapsed", "small")}
        return ", ".join(["ok", *(note for note, holds in notes.items() if holds)])


class _Contest(NamedTuple):
    request: Request
    """What the fits of all the models share."""
    data: Dataset
    criterion: Criterion
    folds: np.ndarray

    def enter(self, model: Model, rounds: int | None) -> _Entry:
        def fitted(data: Dataset) -> Result:
            return quiet_fit(_request_for(model, data, self.request)._replace(brief_search_rounds=rounds))

        try:
            data = self.data.for_model(model)
            fit, messages = fitted(data)
            # The padded fit is scored, so that scoring compiles once too.
            score = self.criterion.score(Trial(fit, data, lambda part: fitted(part).fit, self.folds))
            indices = _indices(fit, data)
        except ValueError as error:
            return _Entry(None, [], np.nan, error)
        if is_exchangeable(model) and data.labels is None:
            fit = fit._of_components(np.arange(n_used(model)))
        return _Entry(fit, messages, score if self.criterion.lower_is_better else -score, indices=indices)


def _indices(fit: Fit, data: Dataset) -> dict[str, Any]:
    found = criteria(fit)
    if found and fit.model._components:
        found |= entropy_indices(fit, data)
    if found and n_patterns(fit, data) <= _PATTERNS_PER_ROW * data.total_weight:
        found |= pattern_indices(fit, data)
    return found


def select(
    key: Array,
    models: Iterable[Model],
    x: Any,
    criterion: Literal["bic", "aic", "icl", "cv", "elbo", "silhouette"] = "bic",
    *,
    folds: int = 5,
    method: Method | None = None,
    restarts: int | Literal["auto"] = "auto",
    weights: Any = None,
    weighting: Literal["auto", "counts", "relative"] = "auto",
    lengths: Any = None,
    groups: Any = None,
    labels: Any = None,
    covariates: Any = None,
    max_iter: int = 1000,
    tol: float | None = None,
) -> Selection:
    """Fit each model, and choose among those that are sound.

    A model that fails or degenerates is marked in the table. A collapsed component competes, but gains
    nothing by its floor. Densities and probabilities of the same column are not compared. Autoregressions
    all get the `hold_back` of the highest order.

    Models that differ only in k, or in a similar covariance structure, share their compiled programs. Under
    `restarts="auto"` each gets a short search, and the leading three a long one.

    Args:
        key: a JAX PRNG key.
        models: the candidates.
        x, method, restarts, weights, weighting, lengths, groups, labels, covariates, max_iter, tol: as for
            `fit`.
        criterion: lower is better for "bic", "aic" and "icl", which is BIC plus twice the classification
            entropy. Higher is better for "cv", the total held-out log-likelihood; "elbo", for variational
            models; and "silhouette", which k-means needs.
        folds: for "cv".

    Returns:
        A record of the `best` fit; all the `fits` in the order given, with None for one that failed; and a
            `table` from column names to lists, which prints as such and has `to_frame()`. That is in the
            order of k, with each model's `rank` and all the indices that apply.

    Warns:
        FitWarning: of what is doubtful in the best fit alone.

    Example:
        >>> import jax, latentmix as lm
        >>> x = [0, 1, 1, 2, 0, 20, 22, 19, 25, 17] * 3
        >>> lm.select(jax.random.key(0), [lm.Mixture(lm.Poisson(), k) for k in (1, 2, 3)], x).best.model.k
        2
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    models, key = _checked_models(models, criterion), concrete_key(key)
    data = Dataset.of(models, x, weights, lengths, covariates, weighting)
    if labels is not None:
        check_aligned(x, labels=labels)
        data = data.labelled(labels, lengths, max(model._n_components for model in models))
    data = data.present()
    n_folds = checked_count(folds, "folds", 2, _MOST_FOLDS)
    drawn = draw_folds(host_generator(key), data, n_folds) if criterion == "cv" else np.empty(0)
    request = Request(
        key,
        models[0],
        None,
        weighting=data.weighting,
        method=method,
        restarts=restarts,
        max_iter=max_iter,
        tol=tol,
    )
    contest = _Contest(request, data, CRITERIA[criterion], drawn)
    settled = [_settled(model, data, request) for model in models]
    if criterion != "silhouette":
        check_comparable([model for model in settled if model is not None], data)
    groups = _groups(models, settled, data, method)

    padded = {index: model for group in groups for index, model in group.items()}
    is_race = isinstance(restarts, str) and len(models) > _LEADERS
    rounds = min(max(_SHARED_ROUNDS // len(models), 1), 4) if is_race else None
    with waiting("select") as status:
        entries = _in_threads(contest, groups, rounds, status)
        if is_race:
            status.task = "select, the leaders"
            leaders = sorted(entries, key=lambda index: entries[index].rank)[:_LEADERS]
            entries |= _in_threads(contest, [{index: padded[index]} for index in leaders], None, status)
    order = sorted(entries, key=lambda index: (entries[index].rank, index))
    best = entries[order[0]]
    if best.fit is None:
        raise ValueError(f"every model failed; the first because {best.error}") from best.error
    unsound = Message("every model degenerated, so their scores do not compare", "See the table's status")
    warn([unsound] * bool(best.flaws) + best.messages, stacklevel=2)
    table = _table(criterion, order, models, entries)
    fits = [on_device(entries[index].fit) for index in range(len(models))]
    return Selection(fits[order[0]], table, fits)


def _checked_models(models: Any, criterion: Any) -> list[Model]:
    checked_choice(criterion, "criterion", CRITERIA)
    if isinstance(models, str | dict) or not isinstance(models, Iterable):
        raise TypeError(f"models must be a list of models, not {models!r:.60}.")
    models = [checked_model(model) for model in islice(models, _MOST_MODELS + 1)]
    if not 0 < len(models) <= _MOST_MODELS:
        raise ValueError(f"models must hold from 1 to {_MOST_MODELS:,} models.")
    for model in models:
        check_refittable(model)
        if not CRITERIA[criterion].takes(model):
            names = [name for name, other in CRITERIA.items() if other.takes(model)]
            common = [name for name in names if all(map(CRITERIA[name].takes, models))]
            usable = " or ".join(map(repr, common or names))
            raise ValueError(f"{criterion!r} is undefined for {model}; use criterion={usable}.")
    return on_same_steps(models)


def _request_for(model: Model, data: Dataset, shared: Request) -> Request:
    x, covariates = data.for_model(model).named
    return shared._replace(
        model=model,
        x=x,
        weights=data.weights,
        lengths=data.units,
        labels=data.named_labels,
        covariates=covariates,
    )


def _settled(model: Model, data: Dataset, shared: Request) -> Model | None:
    """The model with its shapes settled. If it refuses the data, its fit will too, and be marked."""
    try:
        request = _request_for(model, data, shared)
        return checked_inputs(model, request.x, request.lengths, request.row_arguments, None, "init").model
    except ValueError:
        return None


def _groups(
    models: list[Model], settled: list[Model | None], data: Dataset, method: Any
) -> list[dict[int, Model]]:
    """Models by their positions. Those of a group are padded to one k, and share their programs."""
    (rows, n_columns), groups = data.x.shape, []
    widest: dict[Any, tuple[Model, dict[int, Model]]] = {}
    for index in sorted(range(len(models)), key=lambda index: -models[index]._n_components):
        model = settled[index] or models[index]
        try:
            is_plain = can_be_padded(model, checked_method(method, model, n_columns))
        except ValueError:
            is_plain = False
        if not (settled[index] and is_plain and data.labels is None):
            groups.append({index: model})
            continue
        kind = fingerprint(shared_form(model, 0))
        host, group = widest.get(kind, (model, {}))
        waste = rows * (host._cost(n_columns).operations - model._cost(n_columns).operations)
        if not group or waste > _PADDING_OPERATIONS:
            host, group = widest[kind] = model, {}
            groups.append(group)
        group[index] = sharing_of(model).padded(host._n_components)
    return groups


def _in_threads(
    contest: _Contest, groups: list[dict[int, Model]], rounds: int | None, status: Status
) -> dict[int, _Entry]:
    """Compiling, and running small programs, each keep only one core busy."""
    entries: dict[int, _Entry] = {}
    status.stage = lambda: f"{len(entries):,} of {sum(map(len, groups)):,} models"

    def run(group: dict[int, Model]) -> None:
        with among_threads():
            for index, model in group.items():
                threads.raise_if_cancelled()
                entries[index] = contest.enter(model, rounds)

    is_small = contest.data.x.size <= _SMALL_CELLS
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS) if is_small else 1)
    # After Ctrl-C or an error, the fits are cancelled before the pool waits for them.
    with pool, threads.cancelling():
        longest_first = sorted(groups, key=len, reverse=True)
        threads.results([pool.submit(threads.in_callers_context(partial(run, own))) for own in longest_first])
    return dict(sorted(entries.items()))


def _labels(models: list[Model]) -> list[str]:
    """A `Product`'s lists of columns would crowd out its families, so they show only if they differ."""
    whole = [re.sub(r"\b(family|covariance)=", "", str(model)) for model in models]
    short = [re.sub(r"\(\[[^\[\]]*\], ", "(", label) for label in whole]
    return short if len(set(short)) == len(set(whole)) else whole


def _size(model: Model) -> int:
    """Its k, or the dimension of a continuous latent variable."""
    return getattr(model, "rank", None) or getattr(model, "state_dim", None) or model._n_components


def _table(criterion: str, ranked: list[int], models: list[Model], entries: dict[int, _Entry]) -> Table:
    order, sizes = sorted(ranked, key=lambda index: (_size(models[index]), index)), set(map(_size, models))
    sign, fits = 1 if CRITERIA[criterion].lower_is_better else -1, [entries[index].fit for index in order]
    statuses = [entries[index].status for index in order]
    if len(sizes) > 1 and _size(models[ranked[0]]) == max(sizes):
        noun = "k" if models[ranked[0]]._components else "size"
        statuses[order.index(ranked[0])] += f"; the best {noun} is the largest tried"
    columns: dict[str, list[Any]] = {
        "index": order,
        "model": _labels([models[index] for index in order]),
        "k": [models[index]._n_components if models[index]._components else None for index in order],
        "rank": [ranked.index(index) + 1 for index in order],
        criterion: [sign * entries[index].loss for index in order],
        "objective": [np.nan if fit is None else float(fit.objective) for fit in fits],
        "n_parameters": [
            None if fit is None or fit.model._objective.is_bound else fit.n_parameters for fit in fits
        ],
    }
    for name in _INDICES:
        if name not in columns and any(name in entry.indices for entry in entries.values()):
            columns[name] = [entries[index].indices.get(name, np.nan) for index in order]
    return Table(columns | {"status": statuses})

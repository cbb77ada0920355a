"""What a model gives the driver, grouped by purpose. Each group is a value, mostly of bound methods.

Functions take working parameters unless they say otherwise. A field with a default may be left out.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind, Names
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.input.weights import Weighting
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.tracks import ScanCosts
from latentmix.families.base import Change, Doubt, Measure, Separation
from latentmix.families.profiles import Profile
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.objective import Terms, Totals
from latentmix.models.base.probes import Probes
from latentmix.models.starts.moves import Parent
from latentmix.models.starts.repairs import Repair
from latentmix.numerics.coordinates import Cursor
from latentmix.parameters.fixed import Fixed

_Ability = TypeVar("_Ability")
_MARGIN, _MARGIN_PER_WEIGHT = 0.5, 1e-4
# A run that converges very slowly stops about this far below its optimum, per unit weight.
_ROUGH_MARGIN_PER_WEIGHT = 0.01

Scalar = Float[Array, ""] | float

Assignment = Callable[[Any], Float[Array, "k rows"]]
"""From a block of some per-row array to responsibilities."""


@dataclass(frozen=True)
class Unsupported:
    """Stands for an ability that a model lacks, and is false."""

    reason: str
    """It ends a sentence that begins with what the user asked for."""

    def __bool__(self) -> Literal[False]:
        return False


def supported(ability: _Ability | Unsupported, asked_for: str = "this") -> _Ability:
    if isinstance(ability, Unsupported):
        raise ValueError(f"{asked_for} {ability.reason}")
    return ability


def unchanged(value: Any, *_: Any) -> Any:
    return value


def _zero(*_: Any) -> float:
    return 0.0


class Documents(NamedTuple):
    """For a model whose rows are documents, which the driver sees as sequences of pieces."""

    read: Callable[[Any], tuple[Any, Any, Any]]
    """From `x` to the model with its vocabulary, the pieces, and the number of them in each document."""
    describe: Callable[[float], str]
    """From the total weight of the pieces to what was fitted, in the user's terms."""


class InputSpec(NamedTuple):
    """The data that a model takes."""

    violations: Callable[[Any], list[Violation]] = lambda x: []
    """The cells of a (columns, rows) array, of NumPy or JAX, that lie outside the support."""
    takes: Callable[[int], list[CellKind]] = lambda n_columns: [CellKind.NUMBERS] * n_columns
    """What each column of a data frame may hold."""
    takes_categories: bool = False
    measures: Callable[[int], list[Measure]] = lambda n_columns: [Measure.DENSITY] * n_columns
    column_names: Names = None
    """The columns that it asks of a data frame, if it names any."""
    uses_covariates: bool = False
    n_covariates: Callable[[Any], int | None] = lambda published: 0
    """From published parameters to the width of their table of covariates, if they show it."""
    allows_covariates: bool = False
    """Whether it takes any covariates that it is given, without needing them."""
    covariates_at_gaps: bool = False
    """Whether the covariates of a missing step matter, as they do if they drive the latent state."""
    lags: int = 0
    """How many earlier steps are added to each step's covariates."""
    takes_sparse: bool = False
    is_sequential: bool = False
    scan_costs: Callable[[int], ScanCosts | None] = lambda lanes: None
    """For sequences, with this many restarts at once."""
    documents: Documents | None = None

    @property
    def takes_covariates(self) -> bool:
        return self.uses_covariates or self.allows_covariates


class ParameterSpec(NamedTuple):
    """What is known of the published parameters, which all of these take."""

    description: Any
    """See `parameters/description.py`."""
    n_redundant: Callable[[Fixed], int] = lambda fixed: 0
    """In how many directions the free ones can move without changing the distribution."""
    canonical: Callable[[Any], Any] = unchanged
    """Of those that give the same distribution, the ones that a fit from its own starts reports."""
    for_new_data: Callable[[Any, Any, Fixed], Any] | None = None
    """From them and the statistics of the fitted data, to those with which a fit meets a new sequence."""
    profiles: Callable[[Any, int], list[Profile]] = lambda published, n_columns: []
    """For plots, in NumPy."""
    shares: Callable[[Any], Any] | None = None
    """Of the components or topics, where the parameters tell them."""


def likelihood_margin(objective: Array, row_weight: Array, total_weight: Array) -> Array:
    return jnp.maximum(_MARGIN * row_weight, _MARGIN_PER_WEIGHT * total_weight)


def rough_margin(objective: Array, row_weight: Array, total_weight: Array) -> Array:
    return jnp.maximum(_MARGIN * row_weight, _ROUGH_MARGIN_PER_WEIGHT * total_weight)


class LatentGrid(NamedTuple):
    """For an objective that sums over a grid of latent values."""

    refined: Callable[[Any], Any]
    """The model itself, or one with a finer grid if these known published parameters need it."""
    as_fine_as: Callable[[Any], Any]
    """The model on the grid of another."""


class Objective(NamedTuple):
    """What is maximised: the E-step's value, plus a penalty."""

    penalty: Callable[[Any], Scalar] = _zero
    """Such as a log prior."""
    unranked: Callable[[Any], Scalar] = _zero
    """The part of the penalty that is left out when starts are compared."""
    unit: Callable[[Any], Scalar] = lambda params: 1.0
    """What counts as one nat."""
    margin: Callable[[Array, Array, Array], Array] = likelihood_margin
    """From an objective, one row's weight and the total weight, to how near an equally good optimum is."""
    why_no_likelihood: str | None = None
    """For an ELBO: the reason, as in `Unsupported`, why it has no likelihood to count parameters against."""
    pays_for_size: bool = True
    """For an ELBO: whether it can choose a model's size, or only rises with it."""
    is_posterior: bool = False
    """Whether the parameters are distributions over those of another model."""
    is_rough: bool = False
    """Whether a climb creeps on without end, so that it must stop on the gain of many steps."""
    patience: int = 10
    """The fewest such steps."""
    reseeded: Callable[[Array], Any] | None = None
    """If it is estimated from random draws: from a key to the model with other draws."""
    grid: LatentGrid | None = None
    n_diffuse: int = 0
    """How many entries of a sequence's first state have a flat prior. Each uses up one observed cell."""

    @property
    def is_bound(self) -> bool:
        return self.why_no_likelihood is not None

    def scale(self, weighting: Weighting) -> Any:
        """What it is divided by, to be for the weights as given. A log evidence is for rows."""
        return 1 if self.is_posterior else weighting.scale


class Draw(NamedTuple):
    """What one start is made from. A model may vary its kind with the number, the most reliable first."""

    key: Array
    number: Int[Array, ""]
    parent: Parent | None
    try_fast: bool = False
    """Whether passes are costly, so that a start should do without exact ones."""


class RepairOptions(NamedTuple):
    row_weight: Float[Array, ""]
    looks_for_rare: bool
    """Whether components are so large that a whole cluster could hide in one."""
    try_fast: bool


class Starts(NamedTuple):
    neutral: Callable[[Any], Any]
    """From a dtype to parameters that know nothing of the components."""
    draw: Callable[[Draw, Rows, Rows, Any, Fixed], Any]
    """A start, given a sample, the rows, and neutral parameters that hold the fixed values."""
    most: int = 64
    """In one round of a search. At one, the default is a single run."""
    scales: Callable[[Columns], Float[Array, "columns"]] = lambda columns: columns.spread
    """The units in which a row counts as far from the rest."""
    sample: Callable[[Rows, Columns, int], Rows] | None = None
    """Takes the place of the coreset from which starts are drawn and coordinates scaled."""
    can_search_a_sample: bool = True
    """Whether a search may explore a sample of the rows, or stretches of the sequences."""
    rows_needed: int | None = None
    """How many rows determine the parameters, if that does not follow from their number."""
    n_seeds: int = 1
    """How many rows a start needs, if that is more than one for each component."""
    repairs: Callable[[Array, Any, Rows, RepairOptions], list[Repair]] | None = None
    """For a model whose starts can be moves: from a key, parameters and many rows, to aimed ones."""


Words = Mapping[str, tuple[str, str]]
"""From a field of the diagnostics to a finding, with a place for the columns, and advice."""


class Diagnosis(NamedTuple):
    diagnose: Callable[[Any, Float[Array, "k"], Float[Array, ""]], Diagnostics]
    """From parameters, each component's weight, and the weight that counts as one row."""
    noun: str = "component"
    """What messages call one of the k."""
    words: Words = MappingProxyType({})
    """How a model without components words its warnings."""
    doubts: Callable[[Inspection, Any, Fixed], list[Doubt]] = lambda data, published, fixed: []
    """After a fit that is not traced: what only a look at the rows, on the host, can tell."""
    doubts_of_components: Callable[[Any, np.ndarray, Fixed, int], list[Doubt]] = lambda *_: []
    """Likewise from the parameters, the rows in each component, what was fixed, and the number of columns."""
    separations: Callable[[Any, Any], list[Separation]] = lambda published, statistics: []
    is_overparameterized: Callable[[Any, int, Fixed], Any] | None = None
    """From the numbers of free parameters and of columns."""
    must_not_cut: Callable[[Any, int], bool] = lambda published, steps: False
    """Whether a fit of sequences that ended at these parameters must be made again with `parallel=False`."""
    can_drop: bool = False
    """Whether the model has `drop_below`, as a remedy for a small component."""


def exceeds_outcomes(n_free: Any, n_outcomes: float) -> Any:
    """Whether there are more parameters than this many different rows can determine."""
    return n_free > int(min(n_outcomes - 1, 2**31 - 1))


class Density(NamedTuple):
    """For a probability model."""

    sample: Callable[[Array, Any, Bool[Array, "n"], Any], tuple[Array, Array]]
    """From a key, parameters, the rows at which a sequence starts and covariates, to rows and latents."""
    terms: Callable[[Any, Rows, Any], Terms] | Unsupported = Unsupported(
        "is not offered for this model, whose bound equals its log-likelihood; use log_prob."
    )
    """The parts of the bound at given (k, rows) responsibilities, or for None at the posterior."""


class FastKernel(NamedTuple):
    """For an E-step that has a form which is faster but less accurate."""

    error: Callable[[Any], Float[Array, "*k"]]
    """An estimate of its error in a log-density, overall or by component."""
    constant: Callable[[Rows], Scalar] = _zero
    """What it leaves out of the objective."""
    tensor_core_terms: Callable[[Any], int] = lambda params: 0
    """How many products it adds for a log-density, or zero if it keeps off tensor cores."""


class EMStep(NamedTuple):
    """For a model with an M-step."""

    maximize: Callable[[Any, Any, Fixed], Any]
    """From parameters and their statistics to parameters that need only improve the expected objective."""
    changes: Callable[[Any, Any, Rows], list[Change]]
    """From old and new parameters, and a sample for changes that only log-densities can measure."""
    recentred: Callable[[Any, Any, Any], Any] = unchanged
    """From statistics that were taken about old parameters, to what an M-step from new ones needs."""
    extrapolated: Callable[[Any, Any], Any] | None = None
    """About `params + by`, as far as an E-step can be taken there. None if EM's steps are not smooth."""
    probes: Callable[[Any, Fixed], list[Probes]] = lambda params, fixed: []
    """Leaps that are worth trying before a climb is taken for finished."""
    rearranged: Callable[[Any, Float[Array, "k"], Rows, Fixed], Any] = unchanged
    """Given the counts and a sample: a jump that no step would make, and that cannot lower the objective."""
    revives: bool = False
    """Whether that jump fills empty components, and so is part of the M-step that users call."""
    may_overshoot: bool = False
    """Whether an M-step may lower the objective, as a Newton step can, so that the loop must shorten it."""
    fast: FastKernel | None = None
    tempered: Callable[[Any, Rows, Array], tuple[Array, Any]] | Unsupported = Unsupported(
        "takes no temperature; only mixtures and HMMs do."
    )
    """The E-step under the joint density to the power 1 / temperature, with its free energy."""
    with_row_state: Callable[[Any, Rows], Any] = unchanged
    """A start with any state for each row, which a run carries if every step sees these same rows."""
    keeps_row_state: bool = False
    """Whether a fit's last pass goes on from that state, as one that began afresh could end lower."""
    overrelaxed: Callable[[Any, Any, Any, Any], Any] | None = None
    """From parameters, their M-step, the one before and the statistics, to a sound point beyond."""
    implied: Callable[[Any, Any], Any] | None = None
    """From a start and a sample's statistics, to statistics whose M-step gives the start back.

    It is for a model that would never undo what its first few minibatches made of it.
    """


class Gradients(NamedTuple):
    """For a model with unconstrained coordinates, which optimizers and implicit derivatives need."""

    objective: Callable[[Any, Rows], Totals]
    """What the E-step computes, without statistics and in a form that can be differentiated."""
    apply_step: Callable[[Any, Cursor, Float[Array, ""], Fixed], Any]
    """Parameters after a step, given the total weight. A unit step costs about `unit` / 2k per weight."""
    expected_gain: Callable[[Any, Any, Rows], tuple[Array, Totals]] | Unsupported = Unsupported(
        "cannot fit this model, which supports only its own M-step and not one by gradient ascent; "
        "use lm.EM() or lm.Gradient(optimizer)."
    )
    """Q(params) - Q(reference), with the E-step at the reference; and `objective` there."""
    interior_start: Callable[[Any, Fixed], Any] = unchanged
    """A start that keeps to the constraints, and clear of floors, where its gradient would be zero."""
    calibrated: Callable[[Any, Rows], Any] = unchanged
    """The same parameters, with those scales of their coordinates that only a sample can give."""
    optimizer: Callable[[], Any] | None = None
    """For a model without an M-step: gives the optax optimizer that `Gradient` takes by default."""
    batch_size: int | None = None
    """That of the default method."""
    refitted: Callable[[Array, Any, Rows, Fixed], Any] | None = None
    """From a key, parameters and a sample, to those with a part refitted that the optimizer does not move."""
    obstacle: str | None = None
    """A reason, as in `Unsupported`, why no optimizer would reach an optimum under these settings."""


class Sharing(NamedTuple):
    """The forms in which small models share their compiled programs."""

    padded: Callable[[int], Any]
    """An exchangeable model in the shapes of one with this many components."""
    generic: Callable[[], Any]
    """The model with its family's variant as data."""
    resolved_like: Callable[[Any], Any]
    """From a padded or generic form that a fit has resolved, to this model with the same filled in."""
    params_from_generic: Callable[[Any], Any] = unchanged
    """From published parameters of the generic form, to those of this model."""


class Components(NamedTuple):
    """For a model whose latent variable is one of k."""

    n_used: Any
    """Fewer than k if the model is padded."""
    is_exchangeable: bool
    """Whether no setting tells one component from another."""
    subset: Callable[[Any, Any, Float[Array, "m"]], tuple[Any, Any]]
    """From published parameters, an index and the counts there, to those components' model and parameters."""
    statistics_of: Callable[[Any, Any], Any]
    """From statistics and an index, to the statistics of those components."""
    collect: Callable[[Any, Rows, Assignment, Array], Any]
    """Statistics under responsibilities that come from outside, by way of a per-row array."""
    from_partition: Callable[[Array, Any, Data, Fixed], Any]
    """From a key, neutral parameters and rows with `starting_labels`, to a start."""
    n_active: Callable[[Any], Any] = lambda published: None
    """How many have not been dropped, or None if none can be."""
    sharing: Sharing | Unsupported = Unsupported("cannot share programs between numbers of components.")
    kinds: np.ndarray | None = None
    """A number for each component. Only those with the same one can change places."""
    with_shares: Callable[[Any, Any], Any] = unchanged
    """From two sets of parameters, to the first with the weights or the first state of the second."""
    reordered: Callable[[Any, Any], Any] | None = None
    """From published parameters and a permutation to the same distribution, if their order means nothing."""
    with_pairs: Callable[[Any, Rows, Any, Any], Any] | None = None
    """For a chain: from parameters, rows, statistics and (k, k, rows) pair posteriors, to new statistics."""


def by_component(statistics: Any, index: Any) -> Any:
    """The statistics of some components, in this order. A leaf without a leading axis of k is shared."""
    k = len(statistics.counts)
    return jax.tree.map(lambda leaf: leaf[index] if leaf.shape[:1] == (k,) else leaf, statistics)


def scaled_by_component(statistics: Any, scales: Float[Array, "k"], counts: Float[Array, "k"]) -> Any:
    """A leaf that the components share is scaled as the total of these `counts` is."""
    shared = (scales * counts).sum() / counts.sum()

    def scaled(leaf: Array) -> Array:
        is_own = leaf.shape[:1] == scales.shape
        return leaf * (scales.reshape(-1, *[1] * (leaf.ndim - 1)) if is_own else shared)

    return jax.tree.map(scaled, statistics)

"""What a caller asks of the driver."""

from typing import Any, NamedTuple

from jaxtyping import Array

from latentmix.data.distributed.reader import RowArguments
from latentmix.models.base.model import Model
from latentmix.numerics.pytree import listed


class Request(NamedTuple):
    """The arguments of `fit`, not yet checked, and then three that only the library passes."""

    key: Array
    model: Model
    x: Any
    weights: Any = None
    weighting: Any = "auto"
    lengths: Any = None
    labels: Any = None
    covariates: Any = None
    init: Any = None
    init_labels: Any = None
    fixed: Any = ()
    method: Any = None
    restarts: Any = "auto"
    max_iter: Any = 1000
    tol: Any = None
    stop_on: Any = "objective"
    mesh: Any = None
    shard: Any = "rows"
    resume: Any = None
    progress: Any = False

    needs_optimum: bool = False
    """Whether even a large fit must meet `tol`, as it must for a derivative."""
    brief_search_rounds: int | None = None
    """For a search among many: a narrower one than usual, of at most this many rounds."""
    keeps_type: bool = False
    """Whether the result must be in the type of the input, as that of a traced call must."""
    needs_float64: bool = False
    """Whether a fit in float32 has turned out too coarse."""

    def with_lists(self) -> "Request":
        """With a list in place of any view of a dict."""
        return Request._make(map(listed, self))

    @property
    def row_arguments(self) -> RowArguments:
        return RowArguments(self.weights, self.labels, self.covariates, self.init_labels)

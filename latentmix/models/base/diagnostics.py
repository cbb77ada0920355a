"""What went wrong in a fit, as arrays, so that compiled code can report it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.numerics.pytree import Record, resolved

_FLAGS = "inactive", "empty", "small", "collapsed", "collinear", "spurious", "duplicate"
_BY_COMPONENT = "effective_counts", *_FLAGS, "spurious_gain", "collapsed_columns"


class Diagnostics(Record, repr=True):
    """What degenerated in a fit. Outside `jit`, these also become `FitWarning`s.

    Attributes:
        effective_counts: (k,) the weight that each component holds.
        inactive: (k,) was dropped, as the model asked, or is unused by a variational fit. This is no trouble.
        empty: (k,) holds next to no weight.
        small: (k,) holds too few rows to determine its parameters.
        collapsed: (k,) has a direction without variance, other than a constant column.
        collinear: (k,) has collapsed along a combination of columns that each vary, and is not small.
        spurious: (k,) is small or collapsed, and lies inside another component's mass.
        duplicate: (k,) has the same distribution as another component.
        spurious_gain: (k,) the log-likelihood that each of its rows owes to a floor or to chance.
            The search, `bic`, `aic` and `select` leave that out.
        collapsed_columns: (k, columns) the columns involved in each collapse.
        constant_columns: (columns,) has one value, to which the model gave a floor variance.
        imprecise_columns: (columns,) has detail that the floating-point type cannot hold.
        coarse_grid: for an item response model, its nodes are too far apart for the posteriors. Else None.
        flat_latent: for an item response model, the abilities have next to no effect. Else None.
        overparameterized: there are more parameters than the discrete outcomes or the covariances determine.
        invalid_input: traced input failed a check, and the result is NaN.
        non_finite: a step overflowed, and the fit stopped at the parameters before it.
        remaining_gain: the estimated gain per unit weight that further steps would bring.
        restart_converged: (restarts,) whether each start converged.
        restart_spurious: (restarts,) whether each start ended with a spurious component.
        restart_reached: (restarts,) whether each start ended as high as the winner, and as sound.
    """

    effective_counts: Float[Array, "k"]
    inactive: Bool[Array, "k"]
    empty: Bool[Array, "k"]
    small: Bool[Array, "k"]
    collapsed: Bool[Array, "k"]
    collinear: Bool[Array, "k"]
    spurious: Bool[Array, "k"]
    duplicate: Bool[Array, "k"]
    spurious_gain: Float[Array, "k"]
    collapsed_columns: Bool[Array, "k columns"]
    constant_columns: Bool[Array, "columns"]
    imprecise_columns: Bool[Array, "columns"]
    coarse_grid: Bool[Array, ""] | None = resolved(shown=True)
    flat_latent: Bool[Array, ""] | None = resolved(shown=True)
    overparameterized: Bool[Array, ""] = resolved(shown=True)
    invalid_input: Bool[Array, ""] = resolved(shown=True)
    non_finite: Bool[Array, ""] = resolved(shown=True)
    remaining_gain: Float[Array, ""] = resolved(shown=True)
    restart_converged: Bool[Array, "restarts"] = resolved(shown=True)
    restart_spurious: Bool[Array, "restarts"] = resolved(shown=True)
    restart_reached: Bool[Array, "restarts"] = resolved(shown=True)

    @classmethod
    def _without_components(
        cls, counts: Array, collapsed: Array, constant: Array, imprecise: Array
    ) -> "Diagnostics":
        """Of a model that counts as one component, from what is wrong with each column."""
        flags = dict.fromkeys(_FLAGS, jnp.zeros(1, bool)) | {"collapsed": collapsed.any(keepdims=True)}
        of_columns = {
            "collapsed_columns": collapsed[None],
            "constant_columns": constant,
            "imprecise_columns": imprecise,
        }
        return cls(counts, spurious_gain=jnp.zeros_like(counts), **flags, **of_columns)

    @classmethod
    def _of_no_rows(cls, k: int, n_columns: int, dtype: Any) -> "Diagnostics":
        """Of parameters that were given, not fitted."""
        counts, columns, no = np.zeros(k, dtype), np.zeros(n_columns, bool), np.asarray(False)
        fields: dict[str, Any] = dict.fromkeys(_FLAGS, np.zeros(k, bool))
        fields |= dict.fromkeys(("effective_counts", "spurious_gain"), counts)
        fields |= dict.fromkeys(("constant_columns", "imprecise_columns"), columns)
        return cls(**fields, collapsed_columns=np.tile(columns, (k, 1)))._replace(  # type: ignore[arg-type]
            **dict.fromkeys(("overparameterized", "invalid_input", "non_finite"), no),
            **dict.fromkeys(("restart_converged", "restart_spurious", "restart_reached"), np.zeros(0, bool)),
            remaining_gain=np.full((), np.nan, dtype),
        )

    @property
    def _total_spurious_gain(self) -> Float[Array, ""]:
        return (self.effective_counts * self.spurious_gain).sum(-1)

    def _with_components(self, found: "Diagnostics") -> "Diagnostics":
        names = *_BY_COMPONENT, "constant_columns", "coarse_grid", "flat_latent"
        return self._replace(**{name: getattr(found, name) for name in names})

    def _of_components(self, index: Any) -> "Diagnostics":
        return self._replace(**{name: getattr(self, name)[index] for name in _BY_COMPONENT})

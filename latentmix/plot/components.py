"""A fit's components in one form, whatever their family, in NumPy and float64."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from latentmix.families.gaussian.low_rank import LowRankCovariances
from latentmix.families.profiles import Profile
from latentmix.fitting.result.record import Fit
from latentmix.plot.style import Look, look, shortened


class DrawnComponents:
    """A fit's components or topics; a factor model counts as one. For other models, `parts` is empty."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.parts = fit, _parts(fit)
        self.noun = fit.model._diagnosis.noun
        self._places = {column: (part, i) for part in self.parts for i, column in enumerate(part.at)}

    def place(self, column: int) -> tuple[Profile, int]:
        """A column's part, and its position in that."""
        return self._places[column]

    def columns(self, takes: Callable[[Profile], bool]) -> list[int]:
        return sorted(column for part in self.parts if takes(part) for column in part.at)

    @cached_property
    def shares(self) -> Float[np.ndarray, "k"]:
        """The mixing weights, or the share of the fitted rows that each component holds."""
        of_params = self.fit.model._parameters.shares
        shares = np.asarray(
            of_params(self.fit.params) if of_params else self.fit.diagnostics.effective_counts, float
        )
        return shares / shares.sum()

    @cached_property
    def live(self) -> list[int]:
        """The components that hold rows, which are the ones drawn."""
        found = jax.device_get(self.fit.diagnostics)
        return np.flatnonzero(~np.broadcast_to(found.inactive | found.empty, self.shares.shape)).tolist()

    @cached_property
    def looks(self) -> list[Look]:
        """The live components come first in the palette, so that unused ones waste none of it."""
        is_unused = ~np.isin(np.arange(len(self.shares)), self.live)
        return [look(rank) for rank in np.argsort(np.argsort(is_unused, kind="stable")).tolist()]

    def label(self, component: int) -> str:
        share = self.shares[component]
        name = shortened(self.fit.classes[component] if self.fit.classes else component)
        return f"{name} ({share:.0%})" if share >= 0.01 else f"{name} (<1%)"

    def centres(self, columns: list[int]) -> Float[np.ndarray, "k m"]:
        """NaN where the family has none."""
        unknown = np.full(len(self.shares), np.nan)
        places = map(self.place, columns)
        return np.stack([unknown if part.centres is None else part.centres[:, i] for part, i in places], 1)

    def scale(self, first: int, second: int) -> Float[np.ndarray, "k"]:
        """One entry of the scale matrices, which for thousands of columns are never formed whole."""
        (part, i), (other, j) = self.place(first), self.place(second)
        if part is not other:
            return np.zeros(len(self.shares))
        if isinstance(part.scales, LowRankCovariances):
            loadings, noise = part.scales
            return np.asarray((loadings[:, i] * loadings[:, j]).sum(1) + noise[:, i] * (i == j))
        return part.scales[:, i, j] if part.scales.ndim == 3 else part.scales[:, i] * (i == j)

    def marginal(self, column: int) -> Any:
        """The k distributions of a column. They take values with a last axis of length one."""
        part, i = self.place(column)
        assert part.marginal is not None
        return part.marginal(i)


def _parts(fit: Fit) -> list[Profile]:
    model, n_columns = fit.model, fit._n_columns
    profiles = model._parameters.profiles(_on_host(fit.params), n_columns)
    return [
        profile._replace(
            at=profile.at or tuple(range(n_columns if profile.centres is None else profile.centres.shape[1]))
        )
        for profile in profiles
    ]


def _on_host(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), tree)

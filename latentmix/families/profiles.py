"""How a family describes its components to plots and summaries, in NumPy and float64."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float


class Profile(NamedTuple):
    """The components in the columns of one family. Those of a variational fit are its predictive ones."""

    kind: str
    """One of real, positive, hurdle (positive or zero), count, binary, category, share, angle, point
    (a centre and no more) and unknown."""
    centres: Any = None
    """(k, d)."""
    marginal: Callable[[int], Any] | None = None
    """From one of its columns to the k distributions there, in the manner of SciPy's."""
    scales: Any = None
    """(k, d, d), (k, d) if they are diagonal, or a pair of `loadings` and `noise`."""
    df: Any = np.inf
    probs: Any = None
    """(k, d, categories)."""
    at: tuple[int, ...] = ()
    """Its columns, or none if it has them all."""
    are_independent: bool = True
    """False if the columns are related within a component in a way that `scales` does not show."""
    covariates: tuple[int, ...] = ()
    """For a regression, the positions of those that it uses."""
    given_means: Callable[[int, Any], Any] | None = None
    """For a regression: from one of its columns and (rows, k) means there, to the distributions."""


def elliptical(centres: Any, scales: Any, df: Any = np.inf) -> Profile:
    def marginal(i: int) -> Any:
        spread = np.sqrt(variances(scales)[:, i])
        if np.isinf(df).all():
            return from_scipy("norm", centres[:, i], spread)
        return from_scipy("t", df, centres[:, i], spread)

    return Profile("real", centres, marginal, scales, df)


def variances(scales: Any) -> Float[np.ndarray, "k d"]:
    """The diagonals of a profile's `scales`."""
    if isinstance(scales, tuple):
        loadings, noise = scales
        return np.asarray((loadings**2).sum(2) + noise)
    return np.einsum("kdd->kd", scales) if scales.ndim == 3 else scales


def from_scipy(name: str, *parameters: Any) -> Any:
    """A frozen distribution. `scipy.stats` is slow to import, so that waits for its use."""
    from scipy import stats

    return getattr(stats, name)(*parameters)


class Tabled(NamedTuple):
    """The marginal of a column of categories."""

    probs: Float[np.ndarray, "k categories"]

    def pmf(self, codes: np.ndarray) -> Float[np.ndarray, "n k"]:
        return self.probs.T[codes[:, 0].astype(int)]


class DensityOnly(NamedTuple):
    """The marginal of a column of which the quantiles are not known."""

    pdf: Callable[[np.ndarray], Float[np.ndarray, "n k"]]
    cdf: Callable[[np.ndarray], Float[np.ndarray, "n k"]] | None = None


class MassOnly(NamedTuple):
    """The marginal of a column of counts of which the quantiles are not known."""

    pmf: Callable[[np.ndarray], Float[np.ndarray, "n k"]]
    cdf: Callable[[np.ndarray], Float[np.ndarray, "n k"]] | None = None


def stacked(groups: list[list[Profile]], sizes: Sequence[int], n_columns: int) -> list[Profile]:
    """The profiles of all the components, from those of groups of them. What a group lacks is NaN."""
    if max(map(len, groups)) > 1:
        columns = zip(*(_by_column(own, n_columns) for own in groups), strict=True)
        return [
            stacked([[own] for own in each], sizes, 1)[0]._replace(at=(at,))
            for at, each in enumerate(columns)
        ]
    parts = [own for (own,) in groups]

    def joined(values: list[Any]) -> Any:
        shape = next((np.shape(own)[1:] for own in values if own is not None), None)
        filled = (
            np.full((size, *(shape or ())), np.nan) if own is None else own
            for own, size in zip(values, sizes, strict=True)
        )
        return None if shape is None else np.concatenate(list(filled))

    kinds, scales = {part.kind for part in parts}, joined([_as_matrices(part.scales) for part in parts])
    has_probs = len({np.shape(part.probs)[1:] for part in parts}) == 1
    return [
        Profile(
            kinds.pop()
            if len(kinds) == 1 and has_probs
            else "unknown"
            if kinds & {"unknown", "category"}
            else "point",
            joined([part.centres for part in parts]),
            _joined_marginals(parts, lambda values: np.concatenate(values, 1)),
            scales,
            np.concatenate([np.broadcast_to(part.df, size) for part, size in zip(parts, sizes, strict=True)]),
            joined([part.probs for part in parts]) if has_probs else None,
        )
    ]


def mixed(each: list[list[Profile]], weights: Float[np.ndarray, "k m"]) -> list[Profile]:
    """The profiles of components that are mixtures, from those of their own components."""

    def means(values: list[Any]) -> Any:
        return None if values[0] is None else np.einsum("km,km...->k...", weights, np.array(values))

    def of_columns(parts: tuple[Profile, ...]) -> Profile:
        kind, centres = parts[0].kind, means([part.centres for part in parts])
        if kind == "angle":
            centres = np.angle(means([np.exp(1j * part.centres) for part in parts]))
        marginal = _joined_marginals(parts, lambda values: np.einsum("km,knm->nk", weights, values))
        probs = means([part.probs for part in parts])
        return Profile(
            "point" if kind in ("real", "count") else kind,
            centres,
            marginal,
            probs=probs,
            at=parts[0].at,
            are_independent=False,
        )

    return list(map(of_columns, zip(*each, strict=True)))


def _joined_marginals(parts: Sequence[Profile], join: Callable[[Any], np.ndarray]) -> Any:
    if any(part.marginal is None for part in parts):
        return None

    def marginal(column: int) -> Any:
        each = [part.marginal(column) for part in parts]  # type: ignore[misc]
        name, kind = ("pmf", MassOnly) if all(hasattr(own, "pmf") for own in each) else ("pdf", DensityOnly)
        has_cdf = all(getattr(own, "cdf", None) for own in each)
        cdf = (lambda x: join([own.cdf(x) for own in each])) if has_cdf else None
        return kind(lambda x: join([getattr(own, name)(x) for own in each]), cdf)

    return marginal


def _by_column(profiles: list[Profile], n_columns: int) -> list[Profile]:
    found = {}
    for part in profiles:
        for i, column in enumerate(part.at or range(n_columns)):
            centres, probs = (
                None if own is None else own[:, i : i + 1] for own in (part.centres, part.probs)
            )
            scales = None if part.scales is None else variances(part.scales)[:, i : i + 1]
            marginal = part.marginal and partial(_of_column, part, i)
            found[column] = Profile(part.kind, centres, marginal, scales, part.df, probs)
    return [found[column] for column in range(n_columns)]


def _of_column(part: Any, column: int, _: int) -> Any:
    return part.marginal(column)


def _as_matrices(scales: Any) -> Any:
    if isinstance(scales, tuple):
        return scales[0] @ scales[0].swapaxes(1, 2) + _as_matrices(scales[1])
    return scales if scales is None or scales.ndim == 3 else scales[:, :, None] * np.eye(scales.shape[1])

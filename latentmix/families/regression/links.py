"""Responses whose mean follows the predictor through a logarithm or a logit."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change
from latentmix.families.continuous import ratios
from latentmix.families.continuous.gamma import GammaFamilyParams
from latentmix.families.discrete import negative_binomial
from latentmix.families.discrete.binomial import Binomial
from latentmix.families.discrete.negative_binomial import NegativeBinomialParams
from latentmix.families.discrete.tallies import draw_counts, log_negative_binomial
from latentmix.families.profiles import from_scipy
from latentmix.families.regression.lines import Coefficients, Lines, Sums
from latentmix.families.regression.response import Cells, Floors, Response, squares_after
from latentmix.numerics.coordinates import Steps, above, at_origin, grown
from latentmix.numerics.linalg import epsilon, inner, tiny
from latentmix.numerics.newton import inverse_of_power_law
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.special import deviance, digamma_minus_log, log_poisson_peak
from latentmix.parameters.description import Axis, Parameter
from latentmix.parameters.domains import POSITIVE, POSITIVE_WITH_LIMIT
from latentmix.parameters.fixed import Fixed

# A mean is kept within these logarithms, so that its square is finite in float32.
_WIDEST_LOG = 40.0


def _exp(predictors: Array) -> Array:
    return jnp.exp(jnp.clip(predictors, -_WIDEST_LOG, _WIDEST_LOG))


def _below_the_bound(predictors: Array, x: Array) -> Array:
    """What `_exp` leaves out of the log-probability of a count."""
    return x * jnp.minimum(predictors + _WIDEST_LOG, 0)


def _predictors(lines: Lines, rises: Array) -> Float[Array, "k d rows"]:
    return lines.levels + rises[:, :, 0]


def _cells(block: Rows, log_prob: Array, scores: Array, informations: Array, *others: Any) -> Cells:
    """From (k, d, rows) arrays that take no notice of gaps."""
    log_prob, scores, informations = (
        jnp.where(block.missing[None], 0, own) for own in (log_prob, scores, informations)
    )
    return Cells(log_prob.sum(1), scores[:, :, None], informations[:, :, None, None], *others)


@dataclass(frozen=True)
class _LogLink(Response):
    def levels(self, rows: Rows, centre: Array) -> Array:
        means = rows.means()
        return jnp.log(jnp.where(means > 0, means, epsilon(means)))[:, None]

    def means(self, predictors: Array, covariates: Any) -> Array:
        return _exp(predictors[:, :, 0])


@final
class PoissonResponse(_LogLink):
    def cells(self, lines: Lines, rises: Array, block: Rows) -> Cells:
        x, predictors = block.filled()[None], _predictors(lines, rises)
        rates = _exp(predictors)
        log_prob = log_poisson_peak(x) - deviance(x, rates) + _below_the_bound(predictors, x)
        return _cells(block, log_prob, x - rates, rates)

    def draw(self, key: Array, predictors: Array, noise: None, covariates: Any) -> Array:
        return draw_counts(key, _exp(predictors[:, :, 0]))

    def marginal(self, published: Any, column: int, means: np.ndarray) -> Any:
        return from_scipy("poisson", means)


class DispersionSums(NamedTuple):
    exposures: Float[Array, "k d"]
    """The weight of the observed cells."""
    events: Float[Array, "k d"]
    slope: Float[Array, "k d"]
    curvature: Float[Array, "k d"]
    """The log-likelihood's first derivative in the dispersion 1 / size, and minus its second."""


@final
class NegativeBinomialResponse(_LogLink):
    """Its noise is the sizes."""

    def cells(self, lines: Lines, rises: Array, block: Rows) -> Cells:
        x, predictors, sizes = block.filled()[None], _predictors(lines, rises), lines.noise[:, :, None]
        means = _exp(predictors)
        shares = sizes / (sizes + means)

        def noise_sums(resp: Array) -> DispersionSums:
            terms = jnp.ones_like(x), x, *negative_binomial.derivatives(x, means, sizes)
            return DispersionSums(*(inner(resp[:, None] * block.observed[None], term, 2) for term in terms))

        log_prob = log_negative_binomial(x, sizes, means) + _below_the_bound(predictors, x)
        informations = shares * means * ((sizes + x) / (sizes + means))
        return _cells(block, log_prob, shares * (x - means), informations, noise_sums)

    def draw(self, key: Array, predictors: Array, noise: Array, covariates: Any) -> Array:
        return self.family._draw(key, NegativeBinomialParams(_exp(predictors[:, :, 0]), noise))

    def marginal(self, published: Any, column: int, means: np.ndarray) -> Any:
        sizes = published.sizes[:, column]
        return from_scipy("nbinom", sizes, sizes / (sizes + means))

    def temporaries(self, d: int, gaps: int) -> int:
        return 10 * d

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {"sizes": Parameter(("k", "columns"), POSITIVE_WITH_LIMIT)}

    def to_working(self, published: dict[str, Any], levels: Array) -> Array:
        return published["sizes"]

    def publish(self, noise: Array) -> dict[str, Array]:
        return {"sizes": noise}

    def neutral(self, spreads: Array) -> Array:
        return jnp.full_like(spreads, 2)

    def update(self, lines: Lines, sums: Sums, step: Coefficients, floors: Floors, fixed: Fixed) -> Array:
        if "sizes" in fixed:
            return lines.noise
        means, slope, curvature = (own / safe_counts(sums.noise.exposures) for own in sums.noise[1:])
        sizes = negative_binomial.better_sizes(NegativeBinomialParams(means, lines.noise), slope, curvature)
        return jnp.where(has_weight(sums.noise.exposures), sizes, lines.noise)

    def recentred(self, sums: DispersionSums, old: Array, new: Array) -> DispersionSums:
        return sums._replace(slope=sums.slope - sums.curvature * (1 / new - 1 / old))

    def extrapolated(self, noise: Array, by: Array) -> Array:
        return negative_binomial.extrapolated_sizes(noise, by)

    def apply_step(self, lines: Lines, steps: Steps, floors: Floors, fixed: Fixed) -> Array:
        if "sizes" in fixed:
            return lines.noise
        return negative_binomial.moved_sizes(
            NegativeBinomialParams(_exp(lines.levels[..., 0]), lines.noise), steps
        )

    def above(self, noise: Array, floors: Floors, fixed: Fixed) -> Array:
        return noise if "sizes" in fixed else jnp.minimum(noise, 1e4)


class DevianceSums(NamedTuple):
    exposures: Float[Array, "k d"]
    squares: Float[Array, "k d"]
    """The deviance times the shape, which stands in for a Gaussian's squared standardised residuals."""


@final
class GammaResponse(_LogLink):
    """Its noise is the coefficients of variation, shape ** -0.5."""

    has_scale: ClassVar[bool] = True

    def units(self, lines: Lines) -> Array:
        return lines.noise

    def slope_of_mean(self, predictors: Array) -> Array:
        return _exp(predictors)

    def cells(self, lines: Lines, rises: Array, block: Rows) -> Cells:
        x, variations = block.filled(1)[None], lines.noise[:, :, None]
        excess, deviances = ratios.ratio_terms(_exp(_predictors(lines, rises)), x)
        deviances = deviances / variations**2

        def noise_sums(resp: Array) -> DevianceSums:
            weights = resp[:, None] * block.observed[None]
            return DevianceSums(weights.sum(2), 2 * inner(weights, deviances, 2))

        log_prob = ratios.log_gamma_peak(variations**-2) - deviances - jnp.log(x)
        # Far under the mean the observed information vanishes, and the step would be too long.
        return _cells(block, log_prob, excess / variations, jnp.maximum(1 + excess, 0.1), noise_sums)

    def draw(self, key: Array, predictors: Array, noise: Array, covariates: Any) -> Array:
        return self.family._draw(key, GammaFamilyParams(_exp(predictors[:, :, 0]), noise**-2))

    def marginal(self, published: Any, column: int, means: np.ndarray) -> Any:
        return from_scipy("gamma", published.shapes[:, column], 0, means / published.shapes[:, column])

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {"shapes": Parameter(("k", "columns"), POSITIVE)}

    def to_working(self, published: dict[str, Any], levels: Array) -> Array:
        return published["shapes"] ** -0.5

    def publish(self, noise: Array) -> dict[str, Array]:
        return {"shapes": noise**-2}

    def neutral(self, spreads: Array) -> Array:
        return jnp.ones_like(spreads)

    def noise_after(self, sums: Sums, step: Coefficients) -> DevianceSums:
        # The deviance is only about quadratic, so a step is not trusted to remove most of it.
        squares = sums.noise.squares
        return sums.noise._replace(squares=jnp.maximum(squares_after(squares, sums, step), squares / 4))

    def update(self, lines: Lines, sums: Sums, step: Coefficients, floors: Floors, fixed: Fixed) -> Array:
        if "shapes" in fixed:
            return lines.noise
        exposures, squares = self.noise_after(sums, step)
        found = jnp.maximum(lines.noise**2 * squares / safe_counts(exposures) / 2, epsilon(squares) ** 3)
        shapes = inverse_of_power_law(lambda shape: -digamma_minus_log(shape), found, 0.7 / found)
        return jnp.where(has_weight(exposures), self.above(shapes**-0.5, floors, fixed), lines.noise)

    def recentred(self, sums: DevianceSums, old: Array, new: Array) -> DevianceSums:
        return sums._replace(squares=sums.squares * (old / new) ** 2)

    def changes(self, old: Array, new: Array, shares: Array) -> list[Change]:
        return [Change(new / old - 1, 2 * shares[:, None])]

    def extrapolated(self, noise: Array, by: Array) -> Array:
        return grown(noise, by)

    def apply_step(self, lines: Lines, steps: Steps, floors: Floors, fixed: Fixed) -> Array:
        if "shapes" in fixed:
            return lines.noise
        moves = lines.noise * steps.each(floors.shape[1]) * 2**-0.5
        return jnp.sqrt(above(lines.noise**2, at_origin(jnp.minimum(floors, 1)), moves))

    def above(self, noise: Array, floors: Floors, fixed: Fixed) -> Array:
        return noise if "shapes" in fixed else jnp.maximum(noise, jnp.sqrt(jnp.minimum(floors, 1)))


@final
class BinomialResponse(Response):
    """Or a Bernoulli one, which has one trial."""

    def _trials(self, covariates: Any, like: Float[Array, "d rows"]) -> Float[Array, "#d #rows"]:
        if not isinstance(self.family, Binomial):
            return jnp.ones_like(like[:1, :1])
        return jnp.asarray(self.family._trials(covariates, len(like), like.dtype))

    def levels(self, rows: Rows, centre: Array) -> Array:
        trials = rows.with_gaps_in(jnp.broadcast_to(self._trials(rows.covariates, rows.x), rows.x.shape))
        shares = rows.means() / jnp.maximum(trials.means(), tiny(centre))
        return jax.scipy.special.logit(jnp.clip(shares, epsilon(centre), 1 - epsilon(centre)))[:, None]

    def cells(self, lines: Lines, rises: Array, block: Rows) -> Cells:
        x, logits = block.filled()[None], _predictors(lines, rises)
        n = self._trials(block.covariates, block.x)[None]
        yes, no = jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)
        scores = x * no - (n - x) * yes
        if isinstance(self.family, Binomial):
            # In deviances (Loader, 2000), which do not cancel at large counts.
            least = np.exp(-_WIDEST_LOG).item()
            peaks = log_poisson_peak(x) + log_poisson_peak(n - x) - log_poisson_peak(n)
            log_prob = peaks - deviance(x, n * jnp.maximum(yes, least), scores)
            log_prob -= deviance(n - x, n * jnp.maximum(no, least), -scores)
            log_prob += _below_the_bound(logits, x) + _below_the_bound(-logits, n - x)
            log_prob = jnp.where(x > n, -jnp.inf, log_prob)
        else:
            log_prob = jax.nn.log_sigmoid((2 * x - 1) * logits)
        return _cells(block, log_prob, scores, n * yes * no)

    def means(self, predictors: Array, covariates: Any) -> Array:
        return self._trials(covariates, predictors[0, :, 0])[None] * jax.nn.sigmoid(predictors[:, :, 0])

    def draw(self, key: Array, predictors: Array, noise: None, covariates: Any) -> Array:
        probs = jax.nn.sigmoid(predictors[:, :, 0])
        if not isinstance(self.family, Binomial):
            return jax.random.bernoulli(key, probs, mode="high").astype(probs.dtype)
        trials = jnp.broadcast_to(self._trials(covariates.T, probs.T).T, probs.shape)
        return jax.random.binomial(key, trials, probs, dtype=probs.dtype)

    def marginal(self, published: Any, column: int, means: np.ndarray) -> Any:
        if self.family._uses_covariates:
            return None
        d = published.intercepts.shape[1]
        trials = self.family._trials(None, d, int)[column] if isinstance(self.family, Binomial) else 1
        return from_scipy("binom", trials, np.minimum(means / trials, 1))


@final
class CategoricalResponse(Response):
    """A multinomial logit for each column. Its first category is the reference, and keeps its zeros."""

    @property
    def categories(self) -> tuple[Axis, ...]:
        return self.family._parameters.probs.axes[2:]

    def _possible(self, d: int, size: int | None = None) -> Bool[Array, "d c"]:
        if self.family._seen is not None:
            return self.family._seen
        sizes = np.array(self.family._sizes(d) if self.family.n_categories else [size] * d)
        return np.arange(size or sizes.max())[None] < sizes[:, None]  # type: ignore[return-value]

    def n_predictors(self, n_columns: int, shape: tuple[int, ...]) -> Any:
        return (
            self._possible(n_columns, shape[-1]).sum((-2, -1)) - n_columns - (self.family._n_unobserved or 0)
        )

    def levels(self, rows: Rows, centre: Array) -> Array:
        possible = jnp.asarray(self._possible(len(centre)))
        counts = inner(_indicators(rows, possible.shape[1]), rows.weights[None, None], 2)
        logs = jnp.log(jnp.maximum(counts / counts.sum(1, keepdims=True), epsilon(counts)))
        return jnp.where(possible, logs - jnp.take_along_axis(logs, possible.argmax(1)[:, None], 1), 0)

    def temporaries(self, d: int, gaps: int) -> int:
        return 4 * d * max(self.family._sizes(d) if self.family.n_categories else [4]) ** 2

    def _log_probs(self, predictors: Float[Array, "k d c rows"]) -> Array:
        possible = jnp.asarray(self._possible(*predictors.shape[1:3]))[None, :, :, None]
        return jax.nn.log_softmax(jnp.where(possible, predictors, -jnp.inf), axis=2)

    def cells(self, lines: Lines, rises: Array, block: Rows) -> Cells:
        logs, (d, c) = self._log_probs(lines.levels[..., None] + rises), lines.levels.shape[1:]
        x, probs = _indicators(block, c)[None], jnp.exp(logs)
        is_reference = jnp.arange(c)[None] == jnp.asarray(self._possible(d, c)).argmax(1)[:, None]
        is_free = jnp.where(is_reference[:, :, None], 0, block.observed[:, None])[None]
        # A category's own terms are taken from the others', since 1 - p cancels where p is near one.
        is_own = jnp.eye(c, dtype=bool)[None, None, :, :, None]
        others = jnp.where(is_own, 0, probs[:, :, None]).sum(3)
        informations = probs[:, :, :, None] * jnp.where(is_own, others[:, :, :, None], -probs[:, :, None])
        log_prob = jnp.where(x > 0, logs, 0).sum((1, 2))
        scores = is_free * jnp.where(x > 0, others, -probs)
        return Cells(log_prob, scores, informations * is_free[:, :, :, None] * is_free[:, :, None])

    def means(self, predictors: Array, covariates: Any) -> Array:
        return self._log_probs(predictors).argmax(2).astype(predictors.dtype)

    def guesses(self, predictors: Array, noise: None, resp: Array, block: Rows) -> Array:
        return (
            (resp[:, None, None] * jnp.exp(self._log_probs(predictors))).sum(0).argmax(1).astype(resp.dtype)
        )

    def draw(self, key: Array, predictors: Array, noise: None, covariates: Any) -> Array:
        return jax.random.categorical(key, self._log_probs(predictors[..., None])[..., 0]).astype(
            predictors.dtype
        )


def _indicators(block: Rows, size: int) -> Float[Array, "d c rows"]:
    """All zero in a missing cell."""
    return (block.x[:, None] == jnp.arange(size, dtype=block.x.dtype)[None, :, None]).astype(block.x.dtype)

"""The types that a file can hold. A tag is kept for good, wherever its class moves and whatever it is called.

A change to the fields of any of them is a new `VERSION` of the format.
"""

import dataclasses

from latentmix.data.columns import Columns
from latentmix.data.frames.header import Header
from latentmix.data.input.weights import Weighting
from latentmix.data.rounding import Rounding
from latentmix.families import priors
from latentmix.families.combinators import product, selections, union, zero_inflated
from latentmix.families.continuous import (
    beta,
    dirichlet,
    gamma,
    log_normal,
    student_t,
    uniform,
    wishart,
)
from latentmix.families.covariates import Covariates
from latentmix.families.custom import adapter
from latentmix.families.custom import statistics as own_statistics
from latentmix.families.directional import von_mises, von_mises_fisher, watson
from latentmix.families.discrete import (
    bernoulli,
    binomial,
    categorical,
    multinomial,
    negative_binomial,
    poisson,
    tallies,
)
from latentmix.families.exponential import CellSums
from latentmix.families.flow import family as flow
from latentmix.families.gaussian import default_scale, factors, low_rank, prior, rooted
from latentmix.families.gaussian import family as gaussian
from latentmix.families.regression import autoregression, elliptical, lines, links
from latentmix.families.regression import base as regression_base
from latentmix.families.regression import family as regression
from latentmix.fitting.online import drift, guide, update
from latentmix.fitting.result import record
from latentmix.fitting.states import state
from latentmix.fitting.states.checkpoint import Checkpoint
from latentmix.models.autoencoder.likelihoods import VAEParams
from latentmix.models.autoencoder.model import VAE
from latentmix.models.base import diagnostics, objective
from latentmix.models.custom import adapter as own_model
from latentmix.models.factors.model import PPCA, FactorAnalysis, FactorParams
from latentmix.models.hmm import base as chains
from latentmix.models.hmm.model import HMM
from latentmix.models.items.model import ItemResponse, ItemResponseParams
from latentmix.models.kmeans import lloyd
from latentmix.models.kmeans import model as kmeans
from latentmix.models.latent import softmax
from latentmix.models.mixture import base as mixing
from latentmix.models.mixture import model as mixture
from latentmix.models.mixture import nested
from latentmix.models.selective.dynamics import SelectiveSSMParams
from latentmix.models.selective.model import SelectiveSSM
from latentmix.models.state_space import equations, learning
from latentmix.models.state_space.model import LinearGaussianSSM
from latentmix.models.state_space.parameters import LinearGaussianSSMParams
from latentmix.models.state_space.regression import NormalEquations
from latentmix.models.switching import model as switching
from latentmix.models.switching.parameters import SwitchingSSMParams
from latentmix.models.topics import inference
from latentmix.models.topics import model as topics
from latentmix.models.variational import Variational
from latentmix.numerics import least_squares

VERSION = 2

RECORDS: dict[str, type] = {
    "fit": record.Fit,
    "fit.online": update.Memory,
    "fit.sums": update.Sums,
    "fit.guide": guide.Guide,
    "fit.watch": drift.DriftMonitor,
    "diagnostics": diagnostics.Diagnostics,
    "columns": Columns,
    "rounding": Rounding,
    "weighting": Weighting,
    "header": Header,
    # Models
    "kmeans": kmeans.KMeans,
    "kmeans.params": kmeans.KMeansParams,
    "kmeans.statistics": lloyd.Residuals,
    "mixture": mixture.Mixture,
    "mixture.params": mixing.MixtureParams,
    "mixture.statistics": mixing.WithWeights,
    "mixture.group_statistics": mixing.GroupSums,
    "softmax.params": softmax.SoftmaxParams,
    "softmax.statistics": softmax._Sums,
    "variational": Variational,
    "hmm": HMM,
    "hmm.params": chains.HMMParams,
    "hmm.statistics": chains.Counts,
    "state_space": LinearGaussianSSM,
    "state_space.params": LinearGaussianSSMParams,
    "state_space.statistics": learning.Statistics,
    "state_space.sums": equations.Sums,
    "state_space.normal_equations": NormalEquations,
    "switching": switching.SwitchingSSM,
    "switching.params": SwitchingSSMParams,
    "switching.statistics": switching.Statistics,
    "selective": SelectiveSSM,
    "selective.params": SelectiveSSMParams,
    "factor_analysis": FactorAnalysis,
    "ppca": PPCA,
    "factors.params": FactorParams,
    "item_response": ItemResponse,
    "item_response.params": ItemResponseParams,
    "lda": topics.LDA,
    "lda.params": topics.LDAParams,
    "lda.statistics": inference.Statistics,
    "vae": VAE,
    "vae.params": VAEParams,
    "vae.statistics": objective.Totals,
    "own_model": own_model.CustomModel,
    # Families
    "gaussian": gaussian.Gaussian,
    "gaussian.flat": default_scale.Flat,
    "gaussian.params": gaussian.GaussianParams,
    "gaussian.statistics": rooted.Moments,
    "low_rank": low_rank.LowRank,
    "low_rank.params": low_rank.LowRankCovariances,
    "low_rank.statistics": factors.Sums,
    "student_t": student_t.StudentT,
    "student_t.params": student_t.StudentTParams,
    "student_t.statistics": student_t._Statistics,
    "bernoulli": bernoulli.Bernoulli,
    "bernoulli.params": bernoulli.BernoulliParams,
    "categorical": categorical.Categorical,
    "categorical.params": categorical.CategoricalParams,
    "multinomial": multinomial.Multinomial,
    "multinomial.params": multinomial.MultinomialParams,
    "tallies": tallies.Tallies,
    "poisson": poisson.Poisson,
    "poisson.params": poisson.PoissonParams,
    "cells.statistics": CellSums,
    "poisson.statistics": poisson._Sums,
    "von_mises_fisher": von_mises_fisher.VonMisesFisher,
    "von_mises_fisher.params": von_mises_fisher.VonMisesFisherParams,
    "von_mises_fisher.statistics": von_mises_fisher._Sums,
    "regression": regression.LinearRegression,
    "regression.params": regression.LinearRegressionParams,
    "regression.statistics": least_squares.Regression,
    "generalized_regression": regression.Regression,
    "generalized_regression.params": regression.RegressionParams,
    "generalized_regression.statistics": lines.Sums,
    "generalized_regression.overall": regression_base.NullModel,
    "generalized_regression.noise_statistics": elliptical.NoiseSums,
    "generalized_regression.dispersion_statistics": links.DispersionSums,
    "generalized_regression.deviance_statistics": links.DevianceSums,
    "autoregression": autoregression.Autoregression,
    "autoregression.params": autoregression.AutoregressionParams,
    "covariates": Covariates,
    "flow": flow.Flow,
    "flow.params": flow.FlowParams,
    "product": product.Product,
    "product.part": selections.Part,
    "gamma_family": gamma.GammaFamily,
    "gamma_family.params": gamma.GammaFamilyParams,
    "log_normal": log_normal.LogNormal,
    "log_normal.params": log_normal.LogNormalParams,
    "beta_family": beta.BetaFamily,
    "beta_family.params": beta.BetaFamilyParams,
    "dirichlet_family": dirichlet.DirichletFamily,
    "dirichlet_family.params": dirichlet.DirichletFamilyParams,
    "wishart": wishart.Wishart,
    "wishart.params": wishart.WishartParams,
    "wishart.statistics": wishart._Sums,
    "uniform": uniform.Uniform,
    "uniform.params": uniform.UniformParams,
    "binomial": binomial.Binomial,
    "binomial.params": binomial.BinomialParams,
    "negative_binomial": negative_binomial.NegativeBinomial,
    "negative_binomial.params": negative_binomial.NegativeBinomialParams,
    "negative_binomial.statistics": negative_binomial._Sums,
    "von_mises": von_mises.VonMises,
    "von_mises.params": von_mises.VonMisesParams,
    "watson": watson.Watson,
    "watson.params": watson.WatsonParams,
    "watson.statistics": watson._Sums,
    "zero_inflated": zero_inflated.ZeroInflated,
    "zero_inflated.params": zero_inflated.ZeroInflatedParams,
    "zero_inflated.statistics": zero_inflated._Sums,
    "union": union.Union,
    "union.statistics": union._Sums,
    "union.part": union.Member,
    "nested": nested.Nested,
    "nested.statistics": nested._Sums,
    "own_family": adapter.CustomFamily,
    "own_family.statistics": own_statistics.Counts,
    "own_family.sums": own_statistics.Sums,
    "own_family.faults": own_statistics.Faults,
    # Priors
    "beta": priors.Beta,
    "dirichlet": priors.Dirichlet,
    "gamma": priors.Gamma,
    "normal_inverse_wishart": prior.NormalInverseWishart,
    "stick_breaking": priors.StickBreaking,
    # A fit under way
    "state": state.State,
    "checkpoint": Checkpoint,
}
TAGS = {kind: tag for tag, kind in RECORDS.items()}

SEQUENCES: dict[str, type] = {"list": list, "product.statistics": product._Statistics}
"""Beside tuples, which are JSON's own arrays."""


def fields_of(kind: type) -> dict[str, tuple[str, bool]]:
    """From each name in a file to the attribute, and whether that is static."""
    if not dataclasses.is_dataclass(kind):
        return {name: (name, False) for name in kind._fields}  # type: ignore[attr-defined]
    # `LowRank` is no pytree, so all of it is static.
    return {
        field.name.lstrip("_"): (field.name, field.metadata.get("static", kind is low_rank.LowRank))
        for field in dataclasses.fields(kind)
        if not field.metadata.get("unsaved")
    }

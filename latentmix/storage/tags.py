"""The types that a file can hold. A tag is kept for good, wherever its class moves and whatever it is called.

A change to the fields of any of them is a new `VERSION` of the format.
"""

import dataclasses

from latentmix.data.columns import Columns
from latentmix.data.frames.header import Header
from latentmix.data.input.weights import Weighting
from latentmix.data.rounding import Rounding
from latentmix.families import priors
from latentmix.families.combinators import product, selections
from latentmix.families.combinators import regression as generalized
from latentmix.families.conjugate import counts as poisson_posterior
from latentmix.families.conjugate import gaussian as gaussian_posterior
from latentmix.families.continuous import regression, student_t
from latentmix.families.covariates import Covariates
from latentmix.families.custom import adapter
from latentmix.families.custom import statistics as own_statistics
from latentmix.families.directional import von_mises_fisher
from latentmix.families.discrete import bernoulli, categorical, multinomial, poisson, tallies
from latentmix.families.flow import coupling
from latentmix.families.flow import family as flow
from latentmix.families.gaussian import factors, low_rank, prior, rooted, structure
from latentmix.families.gaussian import family as gaussian
from latentmix.fitting import loop
from latentmix.fitting.online import drift, guide, update
from latentmix.fitting.result import record
from latentmix.fitting.search import ranking, rounds, stages
from latentmix.fitting.states import state
from latentmix.methods import accelerated, em, generalized_em, gradient, minibatch, secants
from latentmix.methods.base import Report
from latentmix.methods.custom import adapter as own_method
from latentmix.models.autoencoder.likelihoods import VAEParams
from latentmix.models.autoencoder.model import VAE
from latentmix.models.base import diagnostics, objective
from latentmix.models.custom import adapter as own_model
from latentmix.models.factors.model import PPCA, FactorAnalysis, FactorParams
from latentmix.models.hmm import base as chains
from latentmix.models.hmm.model import HMM
from latentmix.models.items.curves import Items
from latentmix.models.items.model import ItemResponse, ItemResponseParams
from latentmix.models.kmeans import lloyd
from latentmix.models.kmeans import model as kmeans
from latentmix.models.kmeans.gaps import KMeansWithGaps
from latentmix.models.latent import softmax
from latentmix.models.mixture import base as mixing
from latentmix.models.mixture import model as mixture
from latentmix.models.state_space import learning
from latentmix.models.state_space.model import LinearGaussianSSM
from latentmix.models.state_space.parameters import LinearGaussianSSMParams, System
from latentmix.models.topics import inference
from latentmix.models.topics import model as topics
from latentmix.models.variational.hmm import VariationalHMM
from latentmix.models.variational.mixture import VariationalMixture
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
    "kmeans_with_gaps": KMeansWithGaps,
    "kmeans.params": kmeans.KMeansParams,
    "kmeans.statistics": lloyd.Residuals,
    "kmeans.working": kmeans._Clusters,
    "mixture": mixture.Mixture,
    "mixture.params": mixing.MixtureParams,
    "mixture.statistics": mixing.WithWeights,
    "softmax.params": softmax.SoftmaxParams,
    "softmax.statistics": softmax._Sums,
    "variational_mixture": VariationalMixture,
    "hmm": HMM,
    "hmm.params": chains.HMMParams,
    "hmm.statistics": chains.Counts,
    "variational_hmm": VariationalHMM,
    "state_space": LinearGaussianSSM,
    "state_space.params": LinearGaussianSSMParams,
    "state_space.statistics": learning.Statistics,
    "state_space.sums": learning.Sums,
    "state_space.working": System,
    "factor_analysis": FactorAnalysis,
    "ppca": PPCA,
    "factors.params": FactorParams,
    "item_response": ItemResponse,
    "item_response.params": ItemResponseParams,
    "item_response.working": Items,
    "lda": topics.LDA,
    "lda.params": topics.LDAParams,
    "lda.statistics": inference.Statistics,
    "lda.working": topics.Working,
    "vae": VAE,
    "vae.params": VAEParams,
    "vae.statistics": objective.Totals,
    "own_model": own_model.CustomModel,
    "own_model.working": own_model._Working,
    # Families
    "gaussian": gaussian.Gaussian,
    "gaussian.params": gaussian.GaussianParams,
    "gaussian.statistics": rooted.Moments,
    "gaussian.working": structure.Factored,
    "gaussian_posterior.working": gaussian_posterior._Working,
    "low_rank": low_rank.LowRank,
    "low_rank.params": low_rank.LowRankCovariances,
    "low_rank.statistics": factors.Sums,
    "low_rank.whiteners": factors.Whiteners,
    "low_rank.working": low_rank._Factors,
    "student_t": student_t.StudentT,
    "student_t.params": student_t.StudentTParams,
    "student_t.statistics": student_t._Statistics,
    "student_t.working": student_t._Working,
    "bernoulli": bernoulli.Bernoulli,
    "bernoulli.params": bernoulli.BernoulliParams,
    "categorical": categorical.Categorical,
    "categorical.params": categorical.CategoricalParams,
    "multinomial": multinomial.Multinomial,
    "multinomial.params": multinomial.MultinomialParams,
    "tallies": tallies.Tallies,
    "poisson": poisson.Poisson,
    "poisson.params": poisson.PoissonParams,
    "poisson.statistics": poisson._Sums,
    "poisson_posterior.working": poisson_posterior._Working,
    "von_mises_fisher": von_mises_fisher.VonMisesFisher,
    "von_mises_fisher.params": von_mises_fisher.VonMisesFisherParams,
    "von_mises_fisher.statistics": von_mises_fisher._Sums,
    "regression": regression.LinearRegression,
    "regression.params": regression.LinearRegressionParams,
    "regression.statistics": least_squares.Regression,
    "regression.working": regression._Lines,
    "generalized_regression": generalized.Regression,
    "generalized_regression.params": generalized.RegressionParams,
    "generalized_regression.statistics": generalized._Sums,
    "covariates": Covariates,
    "flow": flow.Flow,
    "flow.params": flow.FlowParams,
    "flow.layers": coupling.Layers,
    "flow.working": flow._Working,
    "product": product.Product,
    "product.part": selections.Part,
    "own_family": adapter.CustomFamily,
    "own_family.statistics": own_statistics.Counts,
    "own_family.sums": own_statistics.Sums,
    "own_family.faults": own_statistics.Faults,
    "own_family.working": adapter._Working,
    # Priors
    "beta": priors.Beta,
    "dirichlet": priors.Dirichlet,
    "gamma": priors.Gamma,
    "normal_inverse_wishart": prior.NormalInverseWishart,
    "stick_breaking": priors.StickBreaking,
    # A fit under way
    "state": state.State,
    "state.position": stages.Position,
    "state.explored": rounds.Explored,
    "state.judged": ranking.RankedRuns,
    "state.run": loop.Run,
    "state.report": Report,
    "em": em.EM,
    "em.state": em._State,
    "accelerated_em": accelerated.AcceleratedEM,
    "accelerated_em.state": accelerated._State,
    "accelerated_em.trial": accelerated._Trial,
    "accelerated_em.secants": secants.Secants,
    "minibatch_em": minibatch.MinibatchEM,
    "minibatch_em.state": minibatch._State,
    "minibatch_em.memory": minibatch._Memory,
    "generalized_em": generalized_em.GeneralizedEM,
    "generalized_em.state": generalized_em._State,
    "gradient": gradient.Gradient,
    "gradient.state": gradient._State,
    "gradient.iterate": gradient._Iterate,
    "own_method": own_method.CustomMethod,
    "own_method.state": own_method._State,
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

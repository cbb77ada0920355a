"""Latent-variable models on JAX."""

from latentmix.analysis.alignment import align
from latentmix.analysis.anomalies import AnomalyDetector
from latentmix.analysis.bootstrap import bootstrap
from latentmix.analysis.imputation import imputations, pool
from latentmix.analysis.latents import cluster_posterior, smoothed_states
from latentmix.analysis.likelihood_ratio import likelihood_ratio_test
from latentmix.analysis.reports.errors import standard_errors
from latentmix.analysis.reports.factors import rotate
from latentmix.analysis.reports.residuals import fitted_values, pseudo_residuals
from latentmix.analysis.reports.summary import summary
from latentmix.analysis.selection import select
from latentmix.analysis.silhouette import silhouette
from latentmix.analysis.stability import stability
from latentmix.families.combinators.product import Product
from latentmix.families.combinators.union import Union
from latentmix.families.combinators.zero_inflated import ZeroInflated, ZeroInflatedParams
from latentmix.families.continuous.beta import BetaFamily, BetaFamilyParams
from latentmix.families.continuous.dirichlet import DirichletFamily, DirichletFamilyParams
from latentmix.families.continuous.gamma import GammaFamily, GammaFamilyParams
from latentmix.families.continuous.log_normal import LogNormal, LogNormalParams
from latentmix.families.continuous.student_t import StudentT, StudentTParams
from latentmix.families.continuous.uniform import Uniform, UniformParams
from latentmix.families.continuous.wishart import Wishart, WishartParams
from latentmix.families.custom.family import Family
from latentmix.families.directional.von_mises import VonMises, VonMisesParams
from latentmix.families.directional.von_mises_fisher import VonMisesFisher, VonMisesFisherParams
from latentmix.families.directional.watson import Watson, WatsonParams
from latentmix.families.discrete.bernoulli import Bernoulli, BernoulliParams
from latentmix.families.discrete.binomial import Binomial, BinomialParams
from latentmix.families.discrete.categorical import Categorical, CategoricalParams
from latentmix.families.discrete.multinomial import Multinomial, MultinomialParams
from latentmix.families.discrete.negative_binomial import NegativeBinomial, NegativeBinomialParams
from latentmix.families.discrete.poisson import Poisson, PoissonParams
from latentmix.families.flow.family import Flow, FlowParams
from latentmix.families.gaussian.family import Gaussian, GaussianParams
from latentmix.families.gaussian.low_rank import LowRank, LowRankCovariances
from latentmix.families.gaussian.prior import NormalInverseWishart
from latentmix.families.priors import Beta, Dirichlet, Gamma, StickBreaking
from latentmix.families.regression.autoregression import Autoregression, AutoregressionParams
from latentmix.families.regression.family import (
    LinearRegression,
    LinearRegressionParams,
    Regression,
    RegressionParams,
)
from latentmix.fitting.fit import fit
from latentmix.fitting.iterate import iterate
from latentmix.fitting.online.adaptation import adapt
from latentmix.fitting.pure.elbo import elbo
from latentmix.fitting.pure.steps import e_step, m_step
from latentmix.fitting.result.messages import FitWarning
from latentmix.fitting.result.record import Fit
from latentmix.fitting.states.state import State
from latentmix.methods.accelerated import AcceleratedEM
from latentmix.methods.custom.method import Method
from latentmix.methods.em import EM
from latentmix.methods.generalized_em import GeneralizedEM
from latentmix.methods.gradient import Gradient
from latentmix.methods.minibatch import MinibatchEM
from latentmix.models.autoencoder.likelihoods import VAEParams
from latentmix.models.autoencoder.model import VAE
from latentmix.models.custom.model import Model
from latentmix.models.factors.model import PPCA, FactorAnalysis, FactorParams
from latentmix.models.gaussian_chain.public import GaussianChain
from latentmix.models.hmm.base import HMMParams
from latentmix.models.hmm.chain import MarkovChain
from latentmix.models.hmm.model import HMM
from latentmix.models.items.model import ItemResponse, ItemResponseParams
from latentmix.models.kmeans.model import KMeans, KMeansParams
from latentmix.models.latent.softmax import SoftmaxParams
from latentmix.models.mixture.base import MixtureParams
from latentmix.models.mixture.model import Mixture
from latentmix.models.selective.dynamics import SelectiveSSMParams
from latentmix.models.selective.model import SelectiveSSM
from latentmix.models.state_space.model import LinearGaussianSSM
from latentmix.models.state_space.parameters import LinearGaussianSSMParams
from latentmix.models.switching.model import SwitchingSSM
from latentmix.models.switching.parameters import SwitchingSSMParams
from latentmix.models.topics.model import LDA, LDAParams
from latentmix.models.variational import Variational
from latentmix.storage.files import load, save

__version__ = "0.2.0"

__all__ = [
    "EM",
    "HMM",
    "LDA",
    "PPCA",
    "VAE",
    "AcceleratedEM",
    "AnomalyDetector",
    "Autoregression",
    "AutoregressionParams",
    "Bernoulli",
    "BernoulliParams",
    "Beta",
    "BetaFamily",
    "BetaFamilyParams",
    "Binomial",
    "BinomialParams",
    "Categorical",
    "CategoricalParams",
    "Dirichlet",
    "DirichletFamily",
    "DirichletFamilyParams",
    "FactorAnalysis",
    "FactorParams",
    "Family",
    "Fit",
    "FitWarning",
    "Flow",
    "FlowParams",
    "Gamma",
    "GammaFamily",
    "GammaFamilyParams",
    "Gaussian",
    "GaussianChain",
    "GaussianParams",
    "GeneralizedEM",
    "Gradient",
    "HMMParams",
    "ItemResponse",
    "ItemResponseParams",
    "KMeans",
    "KMeansParams",
    "LDAParams",
    "LinearGaussianSSM",
    "LinearGaussianSSMParams",
    "LinearRegression",
    "LinearRegressionParams",
    "LogNormal",
    "LogNormalParams",
    "LowRank",
    "LowRankCovariances",
    "MarkovChain",
    "Method",
    "MinibatchEM",
    "Mixture",
    "MixtureParams",
    "Model",
    "Multinomial",
    "MultinomialParams",
    "NegativeBinomial",
    "NegativeBinomialParams",
    "NormalInverseWishart",
    "Poisson",
    "PoissonParams",
    "Product",
    "Regression",
    "RegressionParams",
    "SelectiveSSM",
    "SelectiveSSMParams",
    "SoftmaxParams",
    "State",
    "StickBreaking",
    "StudentT",
    "StudentTParams",
    "SwitchingSSM",
    "SwitchingSSMParams",
    "Uniform",
    "UniformParams",
    "Union",
    "VAEParams",
    "Variational",
    "VonMises",
    "VonMisesFisher",
    "VonMisesFisherParams",
    "VonMisesParams",
    "Watson",
    "WatsonParams",
    "Wishart",
    "WishartParams",
    "ZeroInflated",
    "ZeroInflatedParams",
    "adapt",
    "align",
    "bootstrap",
    "cluster_posterior",
    "e_step",
    "elbo",
    "fit",
    "fitted_values",
    "imputations",
    "iterate",
    "likelihood_ratio_test",
    "load",
    "m_step",
    "pool",
    "pseudo_residuals",
    "rotate",
    "save",
    "select",
    "silhouette",
    "smoothed_states",
    "stability",
    "standard_errors",
    "summary",
]

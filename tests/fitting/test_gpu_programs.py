"""What a fit lowered for CUDA may contain. `benchmarks.modelled` reads what XLA then makes of it."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import latentmix as lm
from latentmix.analysis.silhouette import _silhouette
from tests.families.test_custom import Correlated
from tests.helpers import COVARIANCES, KEY, mixture, slow_except

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("as_gpu")]

THREE_TF32_PRODUCTS = "lhs_precision_type = tf32.*accumulation_type = f32.*num_primitive_operations = 3"


def program_for_cuda(function, *shape, dtype="float32"):
    """Its products keep their digits, and no factorisation loops over a batch."""
    lowered = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, dtype)).lower(lowering_platforms=("cuda",))
    text = lowered.as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    assert all(re.search(rf"precision = \[HIGHEST, HIGHEST\]|{THREE_TF32_PRODUCTS}", own) for own in products)
    assert not re.findall(r"cusolver_(?:orgqr|gesvd)_", text)
    for rows, columns in re.findall(r"cusolver_gesvdj_.*?: \(tensor<(?:\d+x)*?(\d+)x(\d+)xf", text):
        assert max(int(rows), int(columns)) <= 32
    return text


def adds_in_fixed_order(text):
    """Not for gradients, which have a scatter for every gather, even of a matrix's diagonal."""
    scatters = re.findall(r'"stablehlo.scatter".*\n.*\n.*', text)
    return all("unique_indices = true" in own for own in scatters if re.search(r"add.*<f\d", own))


def whole_fit(model, **options):
    return lambda x: jax.tree.leaves(lm.fit(KEY, model, x, **options))


def check_program_for_cuda(function, k):
    rows = 1_000_003
    text = program_for_cuda(function, rows, 2)
    assert f"{rows}x2x" in text
    assert f"{k}x{rows}x" not in text
    assert f"{rows}x{k}x" not in text
    assert "callback" not in text
    return text


# No other axis is as long as these k. A search holds a label for each row in each of its three repairs.
@pytest.mark.parametrize("model", [*(mixture(name, 5) for name in COVARIANCES), lm.KMeans(8)], ids=str)
def test_the_program_for_cuda_has_exact_products_and_no_whole_posterior(model):
    assert adds_in_fixed_order(check_program_for_cuda(whole_fit(model), model.k))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [mixture("VVE", 5), mixture(lm.LowRank(1), 5), lm.Variational(mixture(k=5)), lm.Mixture(Correlated(), 5)],
    ids=["axes", "low rank", "variational", "own"],
)
def test_so_have_optimizers_and_gradients(model):
    def objective(x):
        return lm.fit(KEY, model, x, method=lm.GeneralizedEM()).log_prob(x[:2]).sum()

    check_program_for_cuda(jax.grad(objective), 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        lm.SwitchingSSM(2, 2),
        lm.SelectiveSSM(2),
        *(lm.HMM(lm.Gaussian(), 9, parallel=p) for p in (False, True)),
        lm.LinearGaussianSSM(3),
    ],
    ids=str,
)
def test_so_have_models_of_sequences_and_no_table_of_transitions_for_each_step(model):
    def use(x):
        fit = lm.fit(KEY, model, x, restarts=1)
        return fit.filter(x), fit.predict(x), fit.sample_posterior(KEY, x, 1), fit.forecast(x, 2)

    shapes = re.findall(r"tensor<((?:\d+x)+)", program_for_cuda(use, 100_003, 2))
    if isinstance(model, lm.HMM) and not model.parallel:
        assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) < 100_003 * 9 * 9 / 2


@pytest.mark.parametrize(
    "model",
    slow_except(
        [mixture("VEV", 2)],
        [lm.FactorAnalysis(3), lm.PPCA(3), lm.KMeans(130), mixture(lm.LowRank(2), 2), mixture("VEV", 2)],
    ),
    ids=str,
)
def test_so_have_fits_of_wide_rows(model):
    assert adds_in_fixed_order(program_for_cuda(whole_fit(model), 5000, 40))


def test_so_have_topics_silhouettes_and_scores_of_sequences():
    def use(x):
        labels, weights = (x[:, 0] > 0).astype("int32"), x[:, 1]
        topics = lm.fit(KEY, lm.LDA(3), jnp.round(x**2), restarts=1)
        hmm = lm.fit(KEY, lm.HMM(lm.Gaussian(), 2), x[:, :2], restarts=1)
        scores = hmm.log_prob(x[:, :2], lengths=np.array([200, 300]))
        return topics.params, _silhouette(2, x, labels, weights, weights), scores

    assert adds_in_fixed_order(program_for_cuda(use, 500, 40))


def test_the_checks_would_notice_a_fault():
    def program_with(fault):
        return program_for_cuda(lambda x: (fault(x), jnp.matmul(x, x, precision="highest")), 40, 40)

    assert not adds_in_fixed_order(program_with(lambda x: jax.ops.segment_sum(x, np.arange(40) % 2, 2)))
    for fault in jnp.linalg.qr, jnp.linalg.svd, lambda x: x @ x:
        with pytest.raises(AssertionError):
            program_with(fault)


@pytest.mark.parametrize("model", [lm.KMeans(40), mixture("diag", 40)], ids=str)
def test_tensor_cores_are_for_float32_alone(model):
    fit = whole_fit(model, restarts=1)
    assert re.search(THREE_TF32_PRODUCTS, program_for_cuda(fit, 100_000, 32))
    with jax.enable_x64(True):
        assert "tf32" not in program_for_cuda(fit, 100_000, 32, dtype="float64")

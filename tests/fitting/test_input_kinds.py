"""Every model, under every method that it takes, on every kind of input."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy import sparse

import latentmix as lm
from latentmix.fitting.checks import checked_method
from tests.fitting.test_combinations import LINES, MESSAGES
from tests.helpers import KEY, clusters, mixture, quiet_fit

pytestmark = pytest.mark.slow


class Shifted(lm.Family):
    def init(self, key, data, resp):
        return resp.T @ data / resp.sum(0)[:, None]

    def log_prob(self, params, data):
        return norm.logpdf(data[:, None], params[None]).sum(2)

    def constraints(self, params):
        return "real"


REAL = np.float32(clusters(gap=2.0, rows=256, columns=4)[0] * [1, 1.5, 1, 0.5] + [1, 0.5, 0, -0.5])
CHAIN = lm.HMM(lm.Gaussian("diag"), 2)
MODELS = {
    "Mixture": (mixture("diag", 2), REAL),
    "own family": (lm.Mixture(Shifted(), 2), REAL),
    "Variational Mixture": (lm.Variational(mixture("diag", 2)), REAL),
    "KMeans": (lm.KMeans(2), REAL),
    "FactorAnalysis": (lm.FactorAnalysis(1), REAL),
    "PPCA": (lm.PPCA(1), REAL),
    "ItemResponse": (lm.ItemResponse("2pl"), np.float32(REAL > 0)),
    "LDA": (lm.LDA(2), np.round(np.exp(REAL / 2))),
    "VAE": (lm.VAE(1, hidden=(4,), draws=4), REAL),
    "SwitchingSSM": (lm.SwitchingSSM(2, 1), REAL),
    "SelectiveSSM": (lm.SelectiveSSM(1), REAL),
    "HMM": (CHAIN, REAL),
    "Variational HMM": (lm.Variational(CHAIN), REAL),
    "LinearGaussianSSM": (lm.LinearGaussianSSM(1), REAL),
}
ADAM = optax.adam(0.02)
METHODS = {
    "AcceleratedEM": lm.AcceleratedEM(),
    "EM": lm.EM(),
    "MinibatchEM": lm.MinibatchEM(64),
    "GeneralizedEM": lm.GeneralizedEM(),
    "Gradient": lm.Gradient(ADAM),
    "Gradient in batches": lm.Gradient(ADAM, 64),
}
SEQUENTIAL = "HMM", "Variational HMM", "LinearGaussianSSM", "SwitchingSSM", "SelectiveSSM"
KINDS = "sparse", "chunks", "chunks under jit", "sharded under jit"
STEPS = 3


def runs_as_itself(name, method):
    """test_combinations.py holds which pairs are refused, and which stand for another."""
    try:
        running = checked_method(METHODS[method], MODELS[name][0], 4)
    except ValueError:
        return False
    return running._kind is type(METHODS[method])


def refusal(name, kind, method):
    """What the manual says is raised, if anything."""
    own_rows = {"LDA": "`LDA`", "KMeans": "`KMeans`, and some mixtures"}
    row = own_rows.get(name, "of sequences" if name in SEQUENTIAL else "others of rows")
    if (name, kind) == ("KMeans", "sparse") and method._uses_gradients:
        return MESSAGES["no (13)"]
    table = {cells[0]: dict(zip(KINDS, cells[1:], strict=True)) for cells in LINES if len(cells) == 5}
    return MESSAGES.get(table[row].get(kind))


def fits(fit, x, folder):
    """A call for each kind of input."""
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    np.save(folder / "x.npy", x)
    chunks = np.split(x, 4)
    return {
        "lists": lambda: fit(x.tolist()),
        "JAX array": lambda: fit(jnp.asarray(x)),
        "frame": lambda: fit(pd.DataFrame(x, columns=list("abcd"))),
        "sparse": lambda: fit(sparse.csr_array(x)),
        "on disk": lambda: fit(np.load(folder / "x.npy", mmap_mode="r")),
        "chunks": lambda: fit(lambda: iter(chunks)),
        "sharded": lambda: fit(jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))),
        "restarts sharded": lambda: fit(x, mesh=mesh, shard="restarts"),
        "jit": lambda: jax.jit(fit)(x),
        "chunks under jit": lambda: jax.jit(lambda key: fit(lambda: iter(chunks), key))(KEY),
        "sharded under jit": lambda: jax.jit(partial(fit, mesh=mesh))(x),
    }


@pytest.mark.parametrize(
    ("name", "method"), [(n, m) for n in MODELS for m in METHODS if runs_as_itself(n, m)]
)
def test_every_kind_of_input_gives_the_same_climb(name, method, tmp_path):
    (model, x), method = MODELS[name], METHODS[method]
    options = {"method": method, "lengths": [32] * 8 if name in SEQUENTIAL else None, "tol": 0}
    poor = quiet_fit(model, x[:, ::-1], restarts=1, max_iter=0, **options).params
    start = quiet_fit(model, x, init=poor, max_iter=0, **options)
    fit = partial(quiet_fit, model, init=poor, max_iter=STEPS, **options)
    expected = float(fit(x).objective)
    gain, rounding = expected - float(start.objective), 2e-5 * abs(expected)
    assert gain > 50 * rounding
    for kind, call in fits(fit, x, tmp_path).items():
        if message := refusal(name, kind, checked_method(method, model, 4)):
            with pytest.raises(TypeError, match=re.escape(message)):
                call()
            continue
        found = call()
        assert found.n_iter == STEPS, kind
        # Other parts give other minibatches.
        slack = rounding + (0.2 * gain if getattr(method, "batch_size", None) else 0)
        assert float(found.objective) == pytest.approx(expected, abs=slack), kind

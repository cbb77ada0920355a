"""The manual's table of models and methods, held against the checks that `fit` makes first."""

import re
from pathlib import Path

import optax
import pytest

import latentmix as lm
from latentmix.fitting.checks import checked_method

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "combinations.md").read_text("utf-8")
LINES = [[cell.strip() for cell in line.split("|")[1:-1]] for line in PAGE.splitlines()]
HEAD, _, *BODY = (cells for cells in LINES if len(cells) == 7)
MESSAGES = {f"no {cells[0]}": cells[1] for cells in LINES if len(cells) == 2}


class Own(lm.Family):
    def init(self, key, data, resp): ...
    def log_prob(self, params, data): ...
    def constraints(self, params): ...


ADAM, GAUSSIAN, SPARSE = optax.adam(0.01), lm.Gaussian(), lm.Dirichlet(0.5)
METHODS = {
    "`AcceleratedEM`": lm.AcceleratedEM(),
    "`EM`": lm.EM(),
    "`MinibatchEM`": lm.MinibatchEM(32),
    "`GeneralizedEM`": lm.GeneralizedEM(),
    "`Gradient`": lm.Gradient(ADAM),
    "`Gradient` in batches": lm.Gradient(ADAM, 32),
}
PLAIN = [lm.Mixture(GAUSSIAN, 2), lm.HMM(GAUSSIAN, 2)]
MODELS = {
    "`Mixture`, `HMM`": PLAIN,
    "`Variational`": [lm.Variational(model) for model in [*PLAIN, lm.Mixture(GAUSSIAN, 2, SPARSE)]],
    "with `drop_below`": [lm.Mixture(GAUSSIAN, 2, drop_below=0.1)],
    "with a prior under one": [
        lm.Mixture(GAUSSIAN, 2, SPARSE),
        lm.HMM(GAUSSIAN, 2, transitions_prior=SPARSE),
    ],
    "with your own family, or `Flow`": [
        kind(family, 2) for kind in (lm.Mixture, lm.HMM) for family in (Own(), lm.Flow())
    ],
    "`KMeans`": [lm.KMeans(2)],
    "`FactorAnalysis`, `PPCA`, `ItemResponse`, `LinearGaussianSSM`": [
        lm.FactorAnalysis(1),
        lm.PPCA(1),
        lm.ItemResponse("2pl"),
        lm.LinearGaussianSSM(1),
    ],
    "`LDA`": [lm.LDA(2)],
    "`SwitchingSSM`": [lm.SwitchingSSM(2, 1)],
    "`SelectiveSSM`": [lm.SelectiveSSM(1)],
    "`VAE`": [lm.VAE(2), lm.VAE(2, latent=PLAIN[0])],
}


def what_runs(method, model):
    method = checked_method(method, model, 4)
    is_batched = method._kind is lm.Gradient and method._batch_size is not None
    return f"`{method._kind.__name__}`" + " in batches" * is_batched


def test_the_table_of_combinations_is_true():
    assert (HEAD[1:], [cells[0] for cells in BODY]) == (list(METHODS), list(MODELS))
    for name, *cells in BODY:
        for model in MODELS[name]:
            assert what_runs(None, model) == HEAD[1 + cells.index("default")], model
            for (column, method), cell in zip(METHODS.items(), cells, strict=True):
                if cell in MESSAGES:
                    with pytest.raises(ValueError, match=re.escape(MESSAGES[cell])):
                        what_runs(method, model)
                else:
                    expected = column if cell in ("yes", "default") else cell.removeprefix("as ")
                    assert what_runs(method, model) == expected, model

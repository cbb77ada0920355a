"""Very many columns: the memory of default fits of sparse text, and searches against one start.

Each sparse fit has a new process, whose peak includes Python, the compiler and the data.
"""

import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

import latentmix as lm
from benchmarks.common import fastest, parser, peak_bytes, report, timed
from benchmarks.latents import corpus

_K = 20
# Each model, and the form of the corpus that it takes.
_SPARSE = {
    "k-means": (lm.KMeans(_K), "tfidf"),
    "cosine": (lm.KMeans(_K, metric="cosine"), "tfidf"),
    "von Mises-Fisher": (lm.Mixture(lm.VonMisesFisher("tied"), _K), "tfidf"),
    "multinomial": (lm.Mixture(lm.Multinomial(), _K), "counts"),
    "Bernoulli": (lm.Mixture(lm.Bernoulli(), _K), "presence"),
}


def sparse_fit(name: str, folder: Path) -> dict[str, Any]:
    warnings.simplefilter("ignore", lm.FitWarning)
    model, form = _SPARSE[name]
    x = sparse.load_npz(folder / f"{form}.npz")
    seconds, _ = timed(partial(lm.fit, jax.random.key(0), model, x))
    return {"model": name, "non_zeros": x.nnz, "seconds": seconds, "peak_gb": peak_bytes() / 1e9}


def sparse_fits(documents: int, words: int) -> list[dict[str, Any]]:
    counts = corpus(documents, words, _K)
    forms = {"counts": counts, "presence": counts > 0, "tfidf": TfidfTransformer().fit_transform(counts)}
    # On Linux, a process that is spawned starts with its parent's peak. One from a fork server does not.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        for form, x in forms.items():
            sparse.save_npz(Path(folder) / f"{form}.npz", x, compressed=False)
        return list(pool.map(partial(sparse_fit, folder=Path(folder)), _SPARSE))


def search_against_one_start(model: Any, x: np.ndarray) -> dict[str, Any]:
    fit = partial(lm.fit, jax.random.key(0), model, np.float32(x))
    (one, single), (search, searched) = fastest(partial(fit, restarts=1), 2), fastest(fit, 2)
    gain = float(searched.objective - single.objective)
    return {"model": str(model), "shape": x.shape, "one_start_s": one, "default_s": search, "gain": gain}


def main() -> None:
    options = parser(__doc__, "wide").parse_args()
    warnings.simplefilter("ignore", lm.FitWarning)
    report(sparse_fits(100_000, 50_000), options.json.with_stem("sparse"))
    rng = np.random.default_rng(0)
    measures = rng.normal(size=(100, 5)) @ rng.normal(size=(5, 20_000)) + rng.normal(size=(100, 20_000))
    logits = rng.normal(size=(1000, 1)) * rng.uniform(0.5, 2, 2000) + rng.normal(size=2000)
    cases = (lm.FactorAnalysis(5), measures), (lm.ItemResponse("2pl"), rng.logistic(logits) > 0)
    report([search_against_one_start(*case) for case in cases], options.json)


if __name__ == "__main__":
    main()

"""Default fits of large real data beside scikit-learn and faiss, as curves of objective against time.

A curve ends at the library's default call. Its earlier points are the same call, cut short at a few steps.
Ours is compiled already. The objective is for each row: minus the inertia, or the log-likelihood.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.mixture import GaussianMixture

import latentmix as lm
from benchmarks.common import fastest, parser, report, timed

_COLOURS = {"latentmix": "#0072b2", "scikit-learn": "#d55e00", "faiss": "#009e73"}
_CODEBOOKS, _CODES = 16, 256


class Case(NamedTuple):
    name: str
    x: np.ndarray
    k: int
    covariance: str | None = None
    """None for k-means."""


class Contender(NamedTuple):
    fit: Callable[..., Any]
    """Takes `max_iter`."""
    objective: Callable[[Any], float]


def patches(side: int, rows: int, dithered: bool = False) -> np.ndarray:
    """Dithering keeps a Gaussian from collapsing onto equal pixels."""
    cut = partial(extract_patches_2d, patch_size=(side, side), max_patches=rows // 2, random_state=0)
    x = np.concatenate([cut(image) for image in load_sample_images().images]).reshape(rows, -1)
    return np.float32(x + dithered * np.random.default_rng(0).random(x.shape))


def cases(embeddings: np.ndarray | None) -> Iterator[Case]:
    yield Case("patches", patches(6, 130_000), 1024)
    yield Case("patches", patches(3, 60_000, dithered=True), 32, "full")
    if embeddings is not None:
        yield Case("embeddings", embeddings, 256)
        spreads = embeddings.std(0)
        yield Case("embeddings", embeddings[:, spreads > 1e-4 * np.median(spreads)], 64, "diag")


def minus_inertia(x: np.ndarray, centers: Any) -> float:
    return -float((pairwise_distances_argmin_min(np.float64(x), np.float64(centers))[1] ** 2).mean())


def faiss_centers(x: np.ndarray, k: int, max_iter: int = 25) -> np.ndarray:
    clusters = faiss.Kmeans(x.shape[1], k, niter=max_iter, min_points_per_centroid=1)
    clusters.train(x)
    return clusters.centroids


def contenders(case: Case, seed: int) -> dict[str, Contender]:
    _, x, k, covariance = case
    model = lm.Mixture(lm.Gaussian(covariance), k) if covariance else lm.KMeans(k)
    ours = partial(lm.fit, jax.random.key(seed), model, x)
    if covariance:
        mixture = partial(GaussianMixture, k, covariance_type=covariance, random_state=seed)
        # In float32 its full covariances are not positive definite.
        own = np.float64(x) if covariance == "full" else x
        return {
            "latentmix": Contender(ours, lambda fit: float(fit.log_likelihood) / len(x)),
            "scikit-learn": Contender(lambda **cut: mixture(**cut).fit(own), lambda fit: fit.score(own)),
        }
    scored = partial(minus_inertia, x)
    return {
        "latentmix": Contender(ours, lambda fit: scored(fit.params.centers)),
        "scikit-learn": Contender(
            lambda **cut: KMeans(k, random_state=seed, **cut).fit(x).cluster_centers_, scored
        ),
        "faiss": Contender(partial(faiss_centers, x, k), scored),
    }


def curves(case: Case, cuts: list[int], seed: int) -> Iterator[dict[str, Any]]:
    title = f"{case.covariance or 'k-means'}, k={case.k}, {case.name} {len(case.x):,} x {case.x.shape[1]}"
    for library, (fit, objective) in contenders(case, seed).items():
        for steps in *cuts, None:
            call = partial(fit, max_iter=steps) if steps else fit
            seconds, result = timed(call)
            if library == "latentmix" or seconds < 5:
                seconds, result = timed(call)
            point = {"max_iter": steps or "default", "seconds": seconds, "objective": objective(result)}
            yield {"case": title, "library": library, **point}


def draw(points: list[dict[str, Any]], path: Path) -> None:
    titles = list(dict.fromkeys(point["case"] for point in points))
    figure, axes = plt.subplots(len(titles) // 2, 2, figsize=(10, 1.7 * len(titles)), layout="constrained")
    for ax, title in zip(axes.flat, titles, strict=True):
        for library, colour in _COLOURS.items():
            own = [
                (p["seconds"], p["objective"])
                for p in points
                if (p["case"], p["library"]) == (title, library)
            ]
            if own:
                ax.plot(*zip(*own, strict=True), ".-", color=colour, label=library)
                ax.plot(*own[-1], "o", color=colour, markersize=9)
        ax.set(title=title, xlabel="seconds", ylabel="objective per row", xlim=(0, None))
    axes.flat[0].legend(title="large dot: the default call")
    figure.savefig(path, dpi=100)


def quantizer(name: str, x: np.ndarray) -> dict[str, Any]:
    """A product quantizer: a codebook for each slice of the columns."""
    slices = np.stack(np.split(x, _CODEBOOKS, axis=1))
    train = jax.jit(jax.vmap(lambda key, own: lm.fit(key, lm.KMeans(_CODES), own).params.centers))
    ours = partial(train, jax.random.split(jax.random.key(0), _CODEBOOKS), slices)
    (first, _), (seconds, codebooks) = timed(ours), fastest(ours, 2)
    peer = faiss.ProductQuantizer(x.shape[1], _CODEBOOKS, _CODES.bit_length() - 1)
    peer.cp.min_points_per_centroid = 1
    peer_seconds, _ = fastest(partial(peer.train, x), 2)
    theirs = faiss.vector_to_array(peer.centroids).reshape(codebooks.shape)
    return {
        "data": name,
        "shape": x.shape,
        "compiling_s": first - seconds,
        "seconds": seconds,
        "faiss_s": peer_seconds,
        "error": -sum(map(minus_inertia, slices, codebooks)),
        "faiss's": -sum(map(minus_inertia, slices, theirs)),
    }


def main() -> None:
    arguments = parser(__doc__, "whole_fits")
    arguments.add_argument("--embeddings", type=Path, help="a .npy file of sentence embeddings")
    arguments.add_argument("--cuts", type=int, nargs="*", default=[3], help="steps of the earlier points")
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args()
    warnings.simplefilter("ignore")
    embeddings = options.embeddings and np.float32(np.load(options.embeddings))
    points = [point for case in cases(embeddings) for point in curves(case, options.cuts, options.seed)]
    report(points, options.json)
    draw(points, options.json.with_suffix(".png"))
    vectors = {"patches": patches(8, 40_000), "embeddings": embeddings}
    quantizers = [quantizer(name, x) for name, x in vectors.items() if x is not None]
    report(quantizers, options.json.with_stem("quantizers"))


if __name__ == "__main__":
    main()

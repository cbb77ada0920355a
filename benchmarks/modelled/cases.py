"""The fits that are modelled, and their recorded figures."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

import latentmix as lm
from benchmarks.common import product_operations
from benchmarks.modelled.costs import BYTES_PER_SECOND, FLOAT32_PER_SECOND

RECORDED = Path(__file__).with_name("recorded.json")
_MODELS = {
    "full": lambda k: lm.Mixture(lm.Gaussian(), k),
    "diag": lambda k: lm.Mixture(lm.Gaussian("diag"), k),
    "kmeans": lm.KMeans,
    "hmm": lambda k: lm.HMM(lm.Gaussian("diag"), k),
    "state-space": lm.LinearGaussianSSM,
}


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]
    """Rows and columns, or sequences, steps and columns."""
    k: int
    starts: int = 1

    def __str__(self) -> str:
        starts = f", {self.starts} starts" if self.starts > 1 else ""
        return f"{self.model}, {' x '.join(f'{size:,}' for size in self.shape)}, k={self.k:,}{starts}"

    @property
    def built_model(self) -> Any:
        return _MODELS[self.model](self.k)

    def fit(self) -> Callable[[jax.Array], Any]:
        options = {"restarts": self.starts, "method": lm.EM()}
        return lambda x: jax.tree.leaves(lm.fit(jax.random.key(0), self.built_model, x, **options))

    @property
    def data_bytes(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def floor_seconds(self) -> float:
        """The longer of one read of the data, and the products that a step cannot do without, in float32."""
        *rows, columns = self.shape
        operations = self.starts * math.prod(rows) * product_operations(self.model, columns, self.k)
        return max(self.data_bytes / BYTES_PER_SECOND, operations / FLOAT32_PER_SECOND)


# The time to compile hardly depends on the sizes, so the small form has fewer cases, not smaller ones.
SMALL_CASES = [
    Case("full", (1_000_000, 32), 64),
    Case("diag", (1_000_000, 128), 1024),
    Case("full", (250_000, 16), 16, 64),
    Case("kmeans", (1_000_000, 128), 1024),
    Case("hmm", (4096, 500, 8), 16),
]
CASES = [
    *SMALL_CASES,
    Case("kmeans", (250_000, 32), 64, 64),
    Case("hmm", (512, 500, 8), 16, 64),
    Case("hmm", (1_000_000, 8), 16),
    Case("state-space", (10_000, 2), 4),
]


def recorded() -> dict[str, Any]:
    """By case and kernel, with JAX's version under "jax"."""
    return json.loads(RECORDED.read_text(encoding="utf-8"))

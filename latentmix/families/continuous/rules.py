"""What a value must be for a family of positive values, or of proportions."""

from typing import Any

from latentmix.data.input.cells import Violation

# Float32 rounds what is smaller to zero, or to a number that XLA takes for zero.
LEAST_POSITIVE = 2.0**-126


def not_positive(x: Any, family: str) -> list[Violation]:
    return [
        Violation(
            (x >= 0) & (x < LEAST_POSITIVE),
            f"{family} takes values above zero; for exact zeros use lm.ZeroInflated(lm.{family}())",
        ),
        Violation(x < 0, f"{family} takes values above zero; drop such rows, or use lm.Gaussian"),
    ]

"""KL divergence between models and backends, measured by llama-perplexity."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from toolkit.errors import ToolError


@dataclass(frozen=True)
class Divergence:
    mean: float
    standard_error: float

    @staticmethod
    def parse(output: str) -> Divergence:
        found = re.search(r"^Mean +KLD: +(\S+) ± +(\S+)$", output, re.MULTILINE)
        if not found:
            raise ToolError(
                "llama-perplexity printed no mean KL divergence. It needs 100 scored tokens, and scores half "
                "of each chunk: give a longer --text, or raise --chunks or --context."
            )
        return Divergence(float(found[1]), float(found[2]))

    def no_worse_than(self, other: Divergence) -> bool:
        """Allows the other's standard error alone, so that a noisy result earns no slack. NaN is worse."""
        return math.isfinite(other.mean) and self.mean <= other.mean + other.standard_error

    def __str__(self) -> str:
        return f"{self.mean:.6f} ± {self.standard_error:.6f}"

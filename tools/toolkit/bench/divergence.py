"""KL divergence between two sets of logits for the same tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass

from toolkit.models.checkpoint import Array


def _log_probabilities(logits: Array) -> Array:
    import numpy as np

    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


@dataclass(frozen=True)
class Divergence:
    """Over the tokens, in millionths."""

    mean: float
    standard_error: float

    @staticmethod
    def between(exact: Array, other: Array) -> Divergence:
        """Each has a row of logits for each token."""
        import numpy as np

        pairs = zip(map(_log_probabilities, exact), map(_log_probabilities, other))
        each = 1e6 * np.array([(np.exp(p) * (p - q)).sum() for p, q in pairs])
        return Divergence(float(each.mean()), float(each.std(ddof=1)) / math.sqrt(len(each)))

    def __str__(self) -> str:
        return f"{self.mean:,.0f} ± {self.standard_error:,.0f}"

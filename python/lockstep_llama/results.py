"""What a Model returns. Each log-probability and entropy is exactly a float32."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Score:
    """The lists have one item for each scored token."""

    start: int
    """The number of tokens before the scored ones: those of the context, or else the text's first."""
    tokens: list[int]
    logprobs: list[float]
    sum: float
    greedy: bool
    """Whether each token was the likeliest one."""
    entropy: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None


@dataclass(frozen=True)
class Rollout:
    """Two rollouts are equal if only their counts of drafts differ."""

    prompt: list[int]
    tokens: list[int]
    """With the token that ended it."""
    logprobs: list[float]
    """At the sampling temperature, or at 1 for greedy decoding, and before top_k and top_p."""
    text: str
    """Without special tokens, and without the stop."""
    finish: Literal["eos", "stop", "length"]
    drafted: int = field(default=0, compare=False)
    accepted: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Receipt:
    path: Path
    prompt: list[int]
    tokens: list[int]
    text: str
    digest: str


@dataclass(frozen=True)
class Verdict:
    """It is true if the check passed."""

    passed: bool
    report: str
    """What `lockstep verify` prints."""

    def __bool__(self) -> bool:
        return self.passed

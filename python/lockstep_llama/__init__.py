"""Scores, rollouts and receipts whose bits do not depend on the batch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from lockstep_llama.errors import LockstepError
from lockstep_llama.model import Model
from lockstep_llama.results import Receipt, Rollout, Score, Verdict

__all__ = ["LockstepError", "Model", "Receipt", "Rollout", "Score", "Verdict", "load_plugin", "open_model"]

if TYPE_CHECKING:
    from lockstep_llama.loader import load_plugin, open_model
else:

    def __getattr__(name):
        """The loader imports llama_cpp, which is slow, and which the command and Model do without."""
        if name not in ("load_plugin", "open_model"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("lockstep_llama.loader"), name)

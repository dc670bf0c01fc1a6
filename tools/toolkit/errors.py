"""Failures that a user can act on, and how a script reports them."""

from __future__ import annotations

import argparse
import sys
from typing import Callable, NoReturn


class ToolError(Exception):
    """Printed as one message, with no traceback."""


class OfflineError(ToolError):
    """The model hub gave no answer, so a caller may fall back to a generated model."""


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def run_main(name: str, main: Callable[[], int]) -> NoReturn:
    try:
        sys.exit(main())
    except (ToolError, OSError) as error:
        sys.exit(f"{name}: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

"""Installs conda-forge's packages in a prefix, which needs no root."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import ToolError, note
from toolkit.files import locked
from toolkit.process import capture

INSTALLERS = ("micromamba", "mamba", "conda")


def install(prefix: Path, packages: Sequence[str], otherwise: str) -> None:
    """Does nothing if they are there. `otherwise` tells a user with no conda tool what else to do."""
    names = " ".join(packages)
    # A conda prefix cannot be moved into place, so a stamp tells a whole one from an interrupted one.
    stamp = prefix / ".installed"
    with locked(prefix.parent):
        if stamp.is_file() and stamp.read_text() == names:
            return
        installer = next(filter(None, map(shutil.which, INSTALLERS)), None)
        if installer is None:
            raise ToolError(
                f"there is no micromamba, mamba or conda to install {' and '.join(packages)} with.\n"
                f"Install one of them (https://mamba.readthedocs.io) and run this again, or {otherwise}."
            )
        note(f"Installing conda-forge's {' and '.join(packages)} in {prefix}")
        verb = "install" if (prefix / "conda-meta" / "history").is_file() else "create"
        channel = ["--override-channels", "-c", "conda-forge"]
        # Where there is a driver the solver would take CUDA builds, gigabytes that the plugin replaces.
        capture(
            [installer, verb, "-y", "-q", "-p", prefix, *channel, *packages],
            {**os.environ, "CONDA_OVERRIDE_CUDA": ""},
        )
        stamp.write_text(names)

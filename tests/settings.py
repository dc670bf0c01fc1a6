"""Where the tests find things. tests/run overwrites these from its flags before it imports a test."""

from __future__ import annotations

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

from toolkit.build import DEFAULT_BUILD
from toolkit.host import LOCAL_HOST, LOCAL_MODELS, named_host

build: Path = DEFAULT_BUILD
host: Path = named_host() or LOCAL_HOST
models: Path = LOCAL_MODELS
peer: Path | None = None

"""Where the tests find things. tests/run overwrites these from its flags before it imports a test."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))
sys.path.insert(0, str(Path(__file__).resolve().parent / "common"))

from toolkit.setup import packages
from toolkit.setup.build import DEFAULT_BUILD, add_build_flag
from toolkit.setup.host import LOCAL_HOST, LOCAL_MODELS, add_host_flag, add_models_flag, find_host, named_host

TESTS = Path(__file__).resolve().parent

build: Path = DEFAULT_BUILD
host: Path = named_host() or LOCAL_HOST
models: Path = LOCAL_MODELS
peer: Path | None = None
newest_host: Path | None = None
newest_host_failure = ""
other_hosts: list[Path] = []


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_host_flag(parser)
    add_build_flag(parser)
    add_models_flag(parser)


def apply(args: argparse.Namespace, modules: tuple[str, ...] = packages.CONVERTING) -> None:
    """Installs the Python packages and llama.cpp, if they are missing."""
    global build, host, models
    packages.require(modules)
    build, host, models = args.build, find_host(args.host), args.models

"""Generates the benchmark's models, as many at once as fit, and only while nothing is being timed."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from toolkit.bench.works import ENCODERS, GENERATED
from toolkit.errors import note
from toolkit.models.architectures import parts
from toolkit.models.generate import generate_lone_projector, generated
from toolkit.models.quants import QUANTS
from toolkit.models.shapes import SHAPES, file_name
from toolkit.process import capture
from toolkit.setup.build import cores
from toolkit.setup.host import ROOT

MOST_BYTES = 40e9  # at once: in a container, the disk and the memory may look larger than they are


def cached(path: Path) -> Path:
    """Reads a file through, so that the first arm does not load it from the disk alone."""
    buffer = bytearray(1 << 24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return path


def _size(model: str, layers: int | None) -> int:
    name, quant = GENERATED[model]
    shape = replace(SHAPES[name], layers=layers or SHAPES[name].layers)
    return sum(part.tensor.size for part in parts(shape, QUANTS[quant]))


def _generate(missing: Sequence[str], folder: Path, layers: int | None) -> dict[str, Path]:
    """The first, and those after it that fit the disk and stay in the page cache."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = min(0.85 * shutil.disk_usage(folder).free, 0.45 * memory, MOST_BYTES)
    sizes = itertools.accumulate(_size(model, layers) for model in missing)
    batch = missing[: max(sum(size <= room for size in sizes), 1)]
    paths = {model: folder / file_name(*GENERATED[model]) for model in batch}
    note(f"generating {', '.join(batch)}")
    program = [sys.executable, ROOT / "tools" / "model", *(["--layers", str(layers)] if layers else [])]
    with ThreadPoolExecutor(cores()) as pool:  # writes to one file wait for each other
        list(pool.map(capture, ([*program, *GENERATED[m], "--output", paths[m]] for m in batch)))
    return paths


def text_model_of(encoder: Path) -> Path:
    return encoder.with_name(f"text-{encoder.name}")


def _supplied_encoders(models: Sequence[str], directory: Path) -> Iterator[tuple[str, Path]]:
    for model in models:
        with tempfile.TemporaryDirectory(dir=directory) as folder:
            path = Path(folder, file_name(model, "f16"))
            generate_lone_projector(path, text_model_of(path), ENCODERS[model])
            yield model, path


def supplied(models: Sequence[str], directory: Path, layers: int | None) -> Iterator[tuple[str, Path]]:
    """Each model and its file. One that the directory lacks is removed again: large ones fill a disk."""
    directory.mkdir(parents=True, exist_ok=True)
    yield from _supplied_encoders([model for model in models if model in ENCODERS], directory)
    models = [model for model in models if model not in ENCODERS]
    missing = [m for m in models if not (directory / file_name(*GENERATED[m], layers)).is_file()]
    with tempfile.TemporaryDirectory(dir=directory) if missing else nullcontext("") as folder:
        made: dict[str, Path] = {}
        for model in models:
            if model not in missing:
                yield model, cached(generated(directory, *GENERATED[model], layers))
                continue
            made = made or _generate(missing[missing.index(model) :], Path(folder), layers)
            yield model, made[model]
            made.pop(model).unlink()

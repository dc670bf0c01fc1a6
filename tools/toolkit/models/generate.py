"""Writes a model of a given shape with random weights, or an adapter, draft model or projector for one."""

from __future__ import annotations

import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from toolkit.errors import ToolError
from toolkit.files import replacing
from toolkit.models.architectures import adapter_parts, assistant_parts, parts
from toolkit.models.layout import Layout, Value, lay_out
from toolkit.models.parts import Part
from toolkit.models.projectors import PROJECTORS
from toolkit.models.quants import QUANTS
from toolkit.models.shapes import SHAPES, Shape, file_name
from toolkit.models.vocabulary import tokenizer
from toolkit.setup.build import cores

PARALLEL_BYTES = 1 << 28


def _write_part(path: Path, seed: int, offset: int, part: Part) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.writelines(part.buffers(f"{seed}/{part.tensor.name}"))


def _is_written(path: Path, layout: Layout) -> bool:
    if not path.is_file() or path.stat().st_size != layout.size:
        return False
    with path.open("rb") as file:
        return file.read(len(layout.header)) == layout.header


def _write(path: Path, metadata: Mapping[str, Value], content: Sequence[Part], seed: int) -> None:
    layout = lay_out(metadata, [part.tensor for part in content])
    if _is_written(path, layout):
        return
    with replacing(path) as draft:
        free = shutil.disk_usage(draft.parent).free
        if free < layout.size:
            raise ToolError(f"{path} needs {layout.size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        with draft.open("wb") as file:
            file.write(layout.header)
            file.truncate(layout.size)
        jobs = (itertools.repeat(draft), itertools.repeat(seed), layout.offsets, content)
        if layout.size < PARALLEL_BYTES:
            list(map(_write_part, *jobs))
        else:
            with ProcessPoolExecutor(min(cores(), 8)) as pool:
                list(pool.map(_write_part, *jobs))


def _shape(name: str, layers: int | None) -> Shape:
    shape = replace(SHAPES[name], layers=layers or SHAPES[name].layers)
    if shape.layers < shape.period:
        raise ToolError(f"{name} needs {shape.period} layers or more: llama.cpp wants one of each kind")
    return shape


def _title(name: str, seed: int) -> str:
    return f"{name} (random weights, revision {SHAPES[name].revision}, seed {seed})"


def _metadata(shape: Shape, name: str, quant: str, seed: int) -> dict[str, Value]:
    return {
        **shape.metadata(epsilon=1e-5),
        "general.name": _title(name, seed),
        "general.file_type": QUANTS[quant].file_type,
        "general.quantization_version": 2,
        **tokenizer(shape.vocabulary),
    }


def generate(path: Path, name: str, quant: str, layers: int | None = None, seed: int = 0) -> None:
    """Makes `path` the model of that shape and format, unless it already is."""
    shape = _shape(name, layers)
    _write(path, _metadata(shape, name, quant, seed), parts(shape, QUANTS[quant]), seed)


def generate_assistant(path: Path, quant: str) -> None:
    """Likewise the draft model for tiny-gemma4. The format's blocks must be of 64 weights or fewer."""
    name = "tiny-gemma4"
    target = SHAPES[name]
    shape = replace(target, architecture="gemma4-assistant", width=192)
    metadata = {
        **_metadata(shape, name, quant, 0),
        "gemma4-assistant.embedding_length_out": target.width,
        "gemma4-assistant.nextn_predict_layers": shape.layers,
    }
    _write(path, metadata, assistant_parts(shape, target, QUANTS[quant]), 0)


def generate_adapter(
    path: Path, name: str, quant: str, rank: int, layers: int | None = None, seed: int = 0
) -> None:
    """Likewise a LoRA adapter, which fits that shape in any format."""
    shape = _shape(name, layers)
    metadata: dict[str, Value] = {
        "general.architecture": shape.architecture,
        "general.name": _title(name, seed),
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(rank),
    }
    _write(path, metadata, adapter_parts(shape, QUANTS[quant], rank), seed)


def generate_projector(path: Path, name: str, encoder: str, layers: int | None = None, seed: int = 0) -> None:
    """Likewise an encoder with f16 matrices, which fits that shape in any format."""
    projector = PROJECTORS[encoder]
    projector = replace(projector, layers=layers or projector.layers, text_width=SHAPES[name].width)
    metadata = {**projector.metadata(), "general.name": _title(name, seed)}
    _write(path, metadata, list(projector.tensors(projector)), seed)


def generate_lone_projector(path: Path, model: Path, encoder: str) -> None:
    """Likewise one of its true output width, and a model of one layer, since it loads only beside one."""
    name, projector = "tiny-qwen3", PROJECTORS[encoder]
    shape = replace(_shape(name, 1), width=projector.text_width)
    _write(model, _metadata(shape, name, "f16", 0), parts(shape, QUANTS["f16"]), 0)
    _write(path, projector.metadata(), list(projector.tensors(projector)), 0)


def generated(models: Path, name: str, quant: str, layers: int | None = None) -> Path:
    path = models / file_name(name, quant, layers)
    generate(path, name, quant, layers)
    return path


@contextmanager
def borrowed(models: Path, name: str, quant: str) -> Iterator[Path]:
    """As generated(), but a model that was not there is removed afterwards: large ones fill a disk."""
    if (models / file_name(name, quant)).is_file():
        yield generated(models, name, quant)
        return
    models.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=models) as directory:
        yield generated(Path(directory), name, quant)

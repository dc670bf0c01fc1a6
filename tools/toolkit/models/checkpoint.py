"""What the converters share: fetching a Hugging Face checkpoint, reading it, and quantizing the result."""

from __future__ import annotations

import json
import struct
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Callable

from toolkit.errors import ToolError, note
from toolkit.files import locked, replacing
from toolkit.models import gguf
from toolkit.models.download import download
from toolkit.models.quants import COMMON_QUANTS, QUANTS
from toolkit.models.shapes import file_name
from toolkit.process import capture, clean_environment
from toolkit.setup.host import program

WEIGHTS = "model.safetensors"


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def kept_layers(title: str, config: Mapping[str, int], layers: int | None) -> int:
    if layers and layers > config["num_hidden_layers"]:
        raise ToolError(f"cannot keep {layers} layers: {title} has {config['num_hidden_layers']}")
    return layers or config["num_hidden_layers"]


def general_keys(repository: str, licence: str, layers: int | None) -> dict[str, gguf.Value]:
    """What an F32 model says of itself."""
    return {
        "general.name": repository.split("/")[1] + (f" (first {layers} layers)" if layers else ""),
        "general.license": licence,
        "general.file_type": QUANTS["f32"].file_type,
    }


def _read_f32(file: BinaryIO, start: int, entry: dict[str, Any]) -> bytearray:
    begin, end = entry["data_offsets"]
    file.seek(start + begin)
    stored = file.read(end - begin)
    if entry["dtype"] not in ("BF16", "F32") or len(stored) != end - begin:
        raise ValueError("a tensor is cut short, or is neither BF16 nor F32")
    if entry["dtype"] == "F32":
        return bytearray(stored)
    data = bytearray(2 * len(stored))
    data[2::4], data[3::4] = stored[0::2], stored[1::2]
    return data


def write_tensors(
    source: Path,
    path: Path,
    metadata: Mapping[str, gguf.Value],
    names: Mapping[str, str],
    vocabulary: int,
    arrange: Callable[[gguf.Tensor, bytearray], bytearray] | None = None,
) -> None:
    """Writes an F32 model. `names` maps llama.cpp's name of each tensor to the checkpoint's."""
    with (source / WEIGHTS).open("rb") as weights, path.open("wb") as file:
        (length,) = struct.unpack("<Q", weights.read(8))
        index = json.loads(weights.read(min(length, 1 << 24)))
        entries = {ours: index[theirs] for ours, theirs in names.items()}
        entries["token_embd.weight"]["shape"][0] = vocabulary
        tensors = [
            gguf.Tensor(name, gguf.F32, tuple(entry["shape"][::-1])) for name, entry in entries.items()
        ]
        layout = gguf.lay_out(metadata, tensors)
        file.write(layout.header)
        for tensor, offset in zip(tensors, layout.offsets):
            data = _read_f32(weights, 8 + length, entries[tensor.name])
            file.seek(offset)
            file.write(
                memoryview(arrange(tensor, data) if arrange else data)[: tensor.rows * tensor.row_bytes]
            )
        file.truncate(layout.size)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    title: str
    repository: str
    files: Mapping[str, str | None]  # each with its SHA-256, if that is pinned
    write_f32: Callable[[Path, Path, int | None, int | None], None]  # source, result, layers, vocabulary

    def convert(
        self,
        path: Path,
        models: Path,
        host: Path,
        quant: str,
        layers: int | None = None,
        vocabulary: int | None = None,
    ) -> None:
        """Writes the model to `path`. The download stays under `models` for the next conversion."""
        if quant not in COMMON_QUANTS:
            raise ToolError(
                f"{quant} is for generated models; {self.title} comes as {', '.join(COMMON_QUANTS)}"
            )
        source = models / f"{self.name}-source"
        with locked(source):
            for name, digest in self.files.items():
                download(self.repository, name, source, digest)
        note(f"Converting {self.title} to {path}")
        with replacing(path) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
            exact = draft if quant == "f32" else Path(scratch) / "f32.gguf"
            try:
                self.write_f32(source, exact, layers, vocabulary)
            except (KeyError, TypeError, ValueError, struct.error) as error:
                raise ToolError(
                    f"the files in {source} are damaged ({error!r}). Delete them and try again."
                ) from error
            if exact != draft:
                capture([program(host, "llama-quantize"), exact, draft, quant.upper()], clean_environment())

    def converted(
        self, models: Path, host: Path, quant: str, layers: int | None = None, vocabulary: int | None = None
    ) -> Path:
        path = models / file_name(self.name, quant, layers, vocabulary)
        if not path.is_file():
            self.convert(path, models, host, quant, layers, vocabulary)
        return path

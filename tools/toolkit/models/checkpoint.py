"""What the converters share: fetching a Hugging Face checkpoint, reading it, and quantizing the result."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from toolkit.errors import ToolError, note
from toolkit.files import locked, replacing
from toolkit.models import ggml
from toolkit.models.download import download
from toolkit.models.layout import Value, lay_out
from toolkit.models.quants import COMMON_QUANTS, QUANTS
from toolkit.models.shapes import file_name
from toolkit.process import capture, clean_environment
from toolkit.setup.host import program

WEIGHTS = "model.safetensors"

Array = Any  # of numpy, which is imported only for a conversion


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def kept_layers(title: str, config: Mapping[str, int], layers: int | None) -> int:
    if layers and layers > config["num_hidden_layers"]:
        raise ToolError(f"cannot keep {layers} layers: {title} has {config['num_hidden_layers']}")
    return layers or config["num_hidden_layers"]


def general_keys(repository: str, licence: str, layers: int | None) -> dict[str, Value]:
    """What an F32 model says of itself."""
    return {
        "general.name": repository.split("/")[1] + (f" (first {layers} layers)" if layers else ""),
        "general.license": licence,
        "general.file_type": QUANTS["f32"].file_type,
    }


def _read_weights(path: Path) -> dict[str, dict[str, Any]]:
    """Each tensor's dtype, shape and bytes. The package's other readers need torch for BF16."""
    import safetensors

    deserialize: Callable[[bytes], Any] = safetensors.deserialize
    try:
        return dict(deserialize(path.read_bytes()))
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error


def _as_f32(entry: Mapping[str, Any], shape: Sequence[int]) -> Array:
    """The tensor's first rows, which make up `shape`."""
    import numpy as np

    if entry["dtype"] == "F32":
        return np.frombuffer(entry["data"], "<f4", math.prod(shape)).reshape(shape)
    if entry["dtype"] != "BF16":
        raise ValueError(f"a tensor is {entry['dtype']}, and neither BF16 nor F32")
    top_halves = np.frombuffer(entry["data"], "<u2", math.prod(shape)).reshape(shape)
    return np.left_shift(top_halves, 16, dtype="<u4").view("<f4")


def read_tensors(source: Path, names: Mapping[str, str], vocabulary: int) -> dict[str, Array]:
    """In F32. `names` maps llama.cpp's name of each tensor to the checkpoint's."""
    stored = _read_weights(source / WEIGHTS)
    entries = {ours: stored[theirs] for ours, theirs in names.items()}
    entries["token_embd.weight"]["shape"][0] = vocabulary
    return {name: _as_f32(entry, entry["shape"]) for name, entry in entries.items()}


def write_model(
    path: Path,
    metadata: Mapping[str, Value],
    values: Mapping[str, Array],
    stored: Mapping[str, tuple[ggml.TensorType, Array]] | None = None,
) -> None:
    """Writes `values` in F32, but for those that `stored` gives a type and bytes for."""
    content = {**{name: (ggml.F32, data) for name, data in values.items()}, **(stored or {})}
    tensors = [ggml.Tensor(name, kind, values[name].shape[::-1]) for name, (kind, _) in content.items()]
    layout = lay_out(metadata, tensors)
    with path.open("wb") as file:
        file.write(layout.header)
        for (_, data), offset in zip(content.values(), layout.offsets):
            file.seek(offset)
            file.write(data.data)
        file.truncate(layout.size)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    title: str
    repository: str
    files: Mapping[str, str | None]  # each with its SHA-256, if that is pinned
    write_f32: Callable[[Path, Path, int | None, int | None], None]  # source, result, layers, vocabulary

    def downloaded(self, models: Path) -> Path:
        """The folder of the checkpoint's files, which stays under `models` for the next conversion."""
        source = models / f"{self.name}-source"
        with locked(source):
            for name, digest in self.files.items():
                download(self.repository, name, source, digest)
        return source

    def convert(
        self,
        path: Path,
        models: Path,
        host: Path,
        quant: str,
        layers: int | None = None,
        vocabulary: int | None = None,
    ) -> None:
        """Writes the model to `path`."""
        if quant not in COMMON_QUANTS:
            raise ToolError(
                f"{quant} is for generated models; {self.title} comes as {', '.join(COMMON_QUANTS)}"
            )
        source = self.downloaded(models)
        note(f"Converting {self.title} to {path}")
        with replacing(path) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
            exact = draft if quant == "f32" else Path(scratch) / "f32.gguf"
            try:
                self.write_f32(source, exact, layers, vocabulary)
            except (KeyError, TypeError, ValueError) as error:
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

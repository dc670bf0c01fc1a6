"""Writes a model of a given shape with random weights and a small working tokenizer."""

from __future__ import annotations

import itertools
import math
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit import gguf, weights
from toolkit.build import cores
from toolkit.errors import ToolError
from toolkit.files import replacing
from toolkit.shapes import QUANTS, SHAPES, Quant, Shape, file_name

# Raise this whenever the weights change, so that files written earlier are not taken for current.
REVISION = 2
PARALLEL_BYTES = 1 << 28

# A gain is the root mean square of a matrix's output for an input of 1.
QUERY_KEY_GAIN = 1.4  # scores then have a deviation near 2: attention is neither flat nor one-hot
LOGIT_GAIN = 3.0
QUIET_GAIN = 0.5  # for control and byte tokens, so that sampled text goes on and is valid UTF-8

CONTROL_TOKENS = ["<unk>", "<s>", "</s>"]
QUIET_TOKENS = len(CONTROL_TOKENS) + 256


@dataclass(frozen=True)
class Matrix:
    tensor: gguf.Tensor
    gain: float
    quiet_rows: int = 0

    def pieces(self, seed: str) -> Iterable[bytes | memoryview]:
        length = self.tensor.shape[0]
        bands = [(self.quiet_rows, QUIET_GAIN), (self.tensor.rows - self.quiet_rows, self.gain)]
        for band, (rows, gain) in enumerate(bands):
            if rows:
                rms = gain / math.sqrt(length)
                yield from weights.matrix(f"{seed}/{band}", self.tensor.type, length, rows, rms)


@dataclass(frozen=True)
class Vector:
    tensor: gguf.Tensor
    mean: float

    def pieces(self, seed: str) -> Iterable[bytes | memoryview]:
        yield weights.vector(seed, self.tensor.shape[0], self.mean - 0.25, self.mean + 0.25)


def _vector(name: str, length: int, mean: float = 1.0) -> Vector:
    return Vector(gguf.Tensor(name, gguf.F32, (length,)), mean)


def _layer(shape: Shape, quant: Quant, index: int) -> Iterator[Matrix | Vector]:
    prefix = f"blk.{index}"
    sensitive = quant.sensitive if index % 2 else quant.most
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size

    def matrix(name: str, kind: gguf.TensorType, *size: int, gain: float = 1.0) -> Matrix:
        return Matrix(gguf.Tensor(f"{prefix}.{name}.weight", kind, size), gain)

    yield _vector(f"{prefix}.attn_norm.weight", shape.width)
    yield matrix("attn_q", quant.most, shape.width, queries, gain=QUERY_KEY_GAIN)
    yield matrix("attn_k", quant.most, shape.width, keys, gain=QUERY_KEY_GAIN)
    yield matrix("attn_v", sensitive, shape.width, keys)
    yield matrix("attn_output", quant.most, queries, shape.width)
    if shape.architecture == "qwen2":
        for name, length in (("q", queries), ("k", keys), ("v", keys)):
            yield _vector(f"{prefix}.attn_{name}.bias", length, 0.0)
    if shape.architecture in ("qwen3", "qwen3moe", "gemma3"):
        for name in "qk":
            yield _vector(f"{prefix}.attn_{name}_norm.weight", shape.head_size, QUERY_KEY_GAIN)
    if shape.architecture == "gemma3":
        yield _vector(f"{prefix}.post_attention_norm.weight", shape.width, 0.5)
        yield _vector(f"{prefix}.post_ffw_norm.weight", shape.width, 0.5)
    yield _vector(f"{prefix}.ffn_norm.weight", shape.width)
    suffix, experts = ("_exps", [shape.experts]) if shape.experts else ("", [])
    if shape.experts:
        yield matrix("ffn_gate_inp", gguf.F32, shape.width, shape.experts)
    yield matrix(f"ffn_gate{suffix}", quant.most, shape.width, shape.ffn, *experts)
    yield matrix(f"ffn_up{suffix}", quant.most, shape.width, shape.ffn, *experts)
    yield matrix(f"ffn_down{suffix}", sensitive, shape.ffn, shape.width, *experts)


def _layers(shape: Shape, quant: Quant) -> Iterator[Matrix | Vector]:
    kinds = itertools.cycle(quant.in_turn)
    for index in range(shape.layers):
        for part in _layer(shape, quant, index):
            takes_turn = quant.in_turn and part.tensor.type != gguf.F32
            yield replace(part, tensor=replace(part.tensor, type=next(kinds))) if takes_turn else part


def parts(shape: Shape, quant: Quant) -> list[Matrix | Vector]:
    table = (shape.width, shape.vocabulary)
    # Embeddings enter the first layer with a root mean square of 1. gemma3 scales them up itself.
    embedding_gain = 1.0 if shape.architecture == "gemma3" else math.sqrt(shape.width)
    return [
        Matrix(gguf.Tensor("token_embd.weight", quant.most, table), embedding_gain),
        *_layers(shape, quant),
        _vector("output_norm.weight", shape.width),
        Matrix(gguf.Tensor("output.weight", quant.sensitive, table), LOGIT_GAIN, QUIET_TOKENS),
    ]


def _words() -> Iterator[str]:
    """Printable ASCII, then made-up words without end. U+2581 is SentencePiece's space."""
    yield "\u2581"
    yield from map(chr, range(ord("!"), ord("~") + 1))
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]
    yield from syllables
    for count in itertools.count(1):
        yield from ("\u2581" + "".join(word) for word in itertools.product(syllables, repeat=count))


def _tokenizer(size: int) -> dict[str, gguf.Value]:
    words = list(itertools.islice(_words(), size - QUIET_TOKENS))
    normal, unknown, control, byte = 1, 2, 3, 6
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": CONTROL_TOKENS + [f"<0x{n:02X}>" for n in range(256)] + words,
        "tokenizer.ggml.scores": [float(-n) for n in range(size)],
        "tokenizer.ggml.token_type": [unknown, control, control] + [byte] * 256 + [normal] * len(words),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


def _write_part(path: Path, seed: int, offset: int, part: Matrix | Vector) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.writelines(part.pieces(f"{seed}/{part.tensor.name}"))


def _is_written(path: Path, layout: gguf.Layout) -> bool:
    if not path.is_file() or path.stat().st_size != layout.size:
        return False
    with path.open("rb") as file:
        return file.read(len(layout.header)) == layout.header


def generate(path: Path, name: str, quant: str, layers: int | None = None, seed: int = 0) -> None:
    """Makes `path` the model of that shape and format, unless it already is."""
    shape = replace(SHAPES[name], layers=layers or SHAPES[name].layers)
    content = parts(shape, QUANTS[quant])
    metadata = {
        **shape.metadata(epsilon=1e-5),
        "general.name": f"{name} (random weights, revision {REVISION}, seed {seed})",
        "general.file_type": QUANTS[quant].file_type,
        "general.quantization_version": 2,
        **_tokenizer(shape.vocabulary),
    }
    layout = gguf.lay_out(metadata, [part.tensor for part in content])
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


def generated(models: Path, name: str, quant: str, layers: int | None = None) -> Path:
    path = models / file_name(name, quant, layers)
    generate(path, name, quant, layers)
    return path

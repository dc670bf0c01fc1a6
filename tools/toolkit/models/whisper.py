"""Turns openai/whisper-tiny into the F16 file that whisper.cpp loads."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from pathlib import Path

from toolkit.files import locked, replacing
from toolkit.models import ggml
from toolkit.models.checkpoint import WEIGHTS, Array, read_json
from toolkit.models.download import download

REPOSITORY = "openai/whisper-tiny"
FILES = {
    "config.json": None,
    "vocab.json": "8f680bba319e01a653d2e8a5dbc17a9157179e0576e6ce74ce0c06356c6e24f9",
    WEIGHTS: "7ebd0e69e78190ffe1438491fa05cc1f5c1aa3a4c4db3bc1723adbb551ea2395",
}
SAMPLE_RATE, FREQUENCIES = 16000, 201
HEADER = (
    "vocab_size max_source_positions d_model encoder_attention_heads encoder_layers "
    "max_target_positions d_model decoder_attention_heads decoder_layers num_mel_bins"
)
RENAMINGS = {  # applied in this order
    "model.": "",
    "encoder.layer_norm": "encoder.ln_post",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "layer_norm": "ln",
    "layers": "blocks",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def _mel_filters(count: int) -> Array:
    """Triangles of unit area on Slaney's scale, which is linear up to 15 mels at 1 kHz."""
    import numpy as np

    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2000) / step, count + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.linspace(0, SAMPLE_RATE / 2, FREQUENCIES)
    triangles = [corners[n : n + 3] for n in range(count)]
    return np.array([np.interp(hertz, each, (0, 2 / (each[2] - each[0]), 0)) for each in triangles], "<f4")


def _pieces(source: Path) -> list[bytes]:
    """GPT-2's spelling keeps a visible byte, and numbers the others from U+0100."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    vocabulary = read_json(source / "vocab.json")
    table = dict(enumerate(hidden, 256))
    return [piece.translate(table).encode("latin-1") for piece in sorted(vocabulary, key=vocabulary.get)]


def _renamed(name: str) -> str:
    for theirs, ours in RENAMINGS.items():
        name = name.replace(theirs, ours)
    return name


def _content(source: Path) -> Iterator[bytes]:
    from safetensors.numpy import load_file

    config, pieces = read_json(source / "config.json"), _pieces(source)
    yield struct.pack("<4s11i", b"lmgg", *(config[key] for key in HEADER.split()), ggml.F16.number)
    filters = _mel_filters(config["num_mel_bins"])
    yield struct.pack("<2i", *filters.shape) + filters.tobytes()
    yield struct.pack("<i", len(pieces))
    yield from (struct.pack("<i", len(piece)) + piece for piece in pieces)
    for name, values in load_file(source / WEIGHTS).items():
        kind = ggml.F16 if values.ndim > 1 and "positions" not in name else ggml.F32
        shape = (1, len(values)) if "conv" in name and values.ndim == 1 else values.shape[::-1]
        title = _renamed(name).encode()
        yield struct.pack(f"<{3 + len(shape)}i", len(shape), len(title), kind.number, *shape) + title
        yield values.astype("<f2" if kind == ggml.F16 else "<f4").tobytes()


def converted(models: Path) -> tuple[Path, Path]:
    """The folder of the original, and whisper.cpp's file. Both stay under `models`."""
    source, path = models / "whisper-tiny-source", models / "whisper-tiny-f16.bin"
    with locked(source):
        for name, digest in FILES.items():
            download(REPOSITORY, name, source, digest)
        if not path.is_file():
            with replacing(path) as draft, draft.open("wb") as file:
                file.writelines(_content(source))
    return source, path

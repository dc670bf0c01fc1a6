"""Small image and audio encoders for llama.cpp's --mmproj. Patches and heads have their true sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from toolkit.models import ggml
from toolkit.models.layout import Value
from toolkit.models.parts import Part, matrix, vector

LAYERS, HEADS, HIDDEN = 2, 2, 208
MEL_BINS, AUDIO_FRAMES = 128, 1500


@dataclass(frozen=True)
class Projector:
    kind: str  # llama.cpp's name for it
    modality: str
    head_size: int
    settings: dict[str, Value]
    tensors: Callable[[int, int], Iterator[Part]]  # for the encoder's width and the text model's

    @property
    def width(self) -> int:
        return HEADS * self.head_size

    def metadata(self, text_width: int) -> dict[str, Value]:
        own: dict[str, Value] = {
            "embedding_length": self.width,
            "feed_forward_length": HIDDEN,
            "block_count": LAYERS,
            "projection_dim": text_width,
            "attention.head_count": HEADS,
            "attention.layer_norm_epsilon": 1e-6,
            **self.settings,
        }
        return {
            "general.architecture": "clip",
            "clip.projector_type": self.kind,
            f"clip.has_{self.modality}_encoder": True,
            "clip.use_gelu": True,
            **{f"clip.{self.modality}.{key}": value for key, value in own.items()},
        }


def _linear(name: str, inputs: int, outputs: int, biased: bool = True) -> Iterator[Part]:
    yield matrix(f"{name}.weight", ggml.F16, inputs, outputs)
    if biased:
        yield vector(f"{name}.bias", outputs, mean=0.0)


def _norm(name: str, width: int, biased: bool = True) -> Iterator[Part]:
    yield vector(f"{name}.weight", width)
    if biased:
        yield vector(f"{name}.bias", width, mean=0.0)


def _filters(name: str, *size: int) -> Part:
    return matrix(name, ggml.F16, *size, gain=1 / math.sqrt(math.prod(size[1:-1])))


def _blocks(prefix: str, width: int, projections: str = "q k v", biased: bool = True) -> Iterator[Part]:
    for block in (f"{prefix}.blk.{index}" for index in range(LAYERS)):
        for name in projections.split():
            yield from _linear(f"{block}.attn_{name}", width, width * len(name), biased)
        yield from _linear(f"{block}.attn_out", width, width, biased)
        yield from _linear(f"{block}.ffn_up", width, HIDDEN, biased)
        yield from _linear(f"{block}.ffn_down", HIDDEN, width, biased)
        yield from _norm(f"{block}.ln1", width, biased)
        yield from _norm(f"{block}.ln2", width, biased)


def _gemma3(width: int, text_width: int) -> Iterator[Part]:
    yield _filters("v.patch_embd.weight", 14, 14, 3, width)
    yield vector("v.patch_embd.bias", width, mean=0.0)
    yield vector("v.position_embd.weight", width, 16 * 16, mean=0.0)
    yield from _blocks("v", width)
    yield from _norm("v.post_ln", width)
    yield vector("mm.soft_emb_norm.weight", width)
    yield matrix("mm.input_projection.weight", ggml.F16, text_width, width)


def _gemma4(width: int, text_width: int) -> Iterator[Part]:
    yield _filters("v.patch_embd.weight", 16, 16, 3, width)
    yield vector("v.position_embd.weight", width, 256, 2, mean=0.0)
    yield from _blocks("v", width, biased=False)
    for block in (f"v.blk.{index}" for index in range(LAYERS)):
        yield from _linear(f"{block}.ffn_gate", width, HIDDEN, biased=False)
        for name in ("attn_q_norm", "attn_k_norm"):
            yield vector(f"{block}.{name}.weight", width // HEADS, mean=0.5)
        for name in ("attn_post_norm", "ffn_post_norm"):
            yield vector(f"{block}.{name}.weight", width)
    yield from _linear("mm.input_projection", width, text_width, biased=False)


def _qwen3vl(width: int, text_width: int) -> Iterator[Part]:
    for frame in ("", ".1"):
        yield _filters(f"v.patch_embd.weight{frame}", 16, 16, 3, width)
    yield vector("v.patch_embd.bias", width, mean=0.0)
    yield vector("v.position_embd.weight", width, 48 * 48, mean=0.0)
    yield from _blocks("v", width, projections="qkv")
    yield from _norm("v.post_ln", width)
    yield from _linear("mm.0", 4 * width, 4 * width)
    yield from _linear("mm.2", 4 * width, text_width)


def _whisper(width: int, text_width: int) -> Iterator[Part]:
    for layer, channels in ((1, MEL_BINS), (2, width)):
        yield _filters(f"a.conv1d.{layer}.weight", 3, channels, width)
        yield vector(f"a.conv1d.{layer}.bias", 1, width, mean=0.0)
    yield vector("a.position_embd.weight", width, AUDIO_FRAMES, mean=0.0)
    yield from (part for part in _blocks("a", width) if not part.tensor.name.endswith("attn_k.bias"))
    yield from _norm("a.post_ln", width)
    yield from _linear("mm.a.fc", width, text_width)


def _images(size: int, patch: int) -> dict[str, Value]:
    return {"image_size": size, "patch_size": patch, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


PROJECTORS = {
    "gemma3": Projector("gemma3", "vision", 72, _images(224, 14), _gemma3),
    "gemma4": Projector("gemma4v", "vision", 72, _images(224, 16), _gemma4),
    "qwen3vl": Projector(
        "qwen3vl_merger", "vision", 72, {**_images(768, 16), "spatial_merge_size": 2}, _qwen3vl
    ),
    "whisper": Projector("qwen2a", "audio", 64, {"num_mel_bins": MEL_BINS}, _whisper),
}

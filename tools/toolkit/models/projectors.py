"""Image and audio encoders for llama.cpp's --mmproj, in their true geometry or cut down for tests."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from toolkit.models import ggml
from toolkit.models.layout import Value
from toolkit.models.parts import Part, matrix, vector

MEL_BINS = 128


@dataclass(frozen=True)
class Projector:
    kind: str  # llama.cpp's name for it
    modality: str
    tensors: Callable[[Projector], Iterator[Part]]
    layers: int
    heads: int
    head_size: int
    hidden: int
    positions: int  # rows of its table of them
    text_width: int
    settings: dict[str, Value]

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    def metadata(self) -> dict[str, Value]:
        own: dict[str, Value] = {
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "block_count": self.layers,
            "projection_dim": self.text_width,
            "attention.head_count": self.heads,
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


def _blocks(
    prefix: str, encoder: Projector, projections: str = "q k v", biased: bool = True
) -> Iterator[Part]:
    width = encoder.width
    for block in (f"{prefix}.blk.{index}" for index in range(encoder.layers)):
        for name in projections.split():
            yield from _linear(f"{block}.attn_{name}", width, width * len(name), biased)
        yield from _linear(f"{block}.attn_out", width, width, biased)
        yield from _linear(f"{block}.ffn_up", width, encoder.hidden, biased)
        yield from _linear(f"{block}.ffn_down", encoder.hidden, width, biased)
        yield from _norm(f"{block}.ln1", width, biased)
        yield from _norm(f"{block}.ln2", width, biased)


def _gemma3(encoder: Projector) -> Iterator[Part]:
    width, text_width = encoder.width, encoder.text_width
    yield _filters("v.patch_embd.weight", 14, 14, 3, width)
    yield vector("v.patch_embd.bias", width, mean=0.0)
    yield vector("v.position_embd.weight", width, encoder.positions, mean=0.0)
    yield from _blocks("v", encoder)
    yield from _norm("v.post_ln", width)
    yield vector("mm.soft_emb_norm.weight", width)
    yield matrix("mm.input_projection.weight", ggml.F16, text_width, width)


def _gemma4(encoder: Projector) -> Iterator[Part]:
    width, text_width = encoder.width, encoder.text_width
    yield _filters("v.patch_embd.weight", 16, 16, 3, width)
    yield vector("v.position_embd.weight", width, encoder.positions, 2, mean=0.0)
    yield from _blocks("v", encoder, biased=False)
    for block in (f"v.blk.{index}" for index in range(encoder.layers)):
        yield from _linear(f"{block}.ffn_gate", width, encoder.hidden, biased=False)
        for name in ("attn_q_norm", "attn_k_norm"):
            yield vector(f"{block}.{name}.weight", encoder.head_size, mean=0.5)
        for name in ("attn_post_norm", "ffn_post_norm"):
            yield vector(f"{block}.{name}.weight", width)
    yield from _linear("mm.input_projection", width, text_width, biased=False)


def _qwen3vl(encoder: Projector) -> Iterator[Part]:
    width, text_width = encoder.width, encoder.text_width
    for frame in ("", ".1"):
        yield _filters(f"v.patch_embd.weight{frame}", 16, 16, 3, width)
    yield vector("v.patch_embd.bias", width, mean=0.0)
    yield vector("v.position_embd.weight", width, encoder.positions, mean=0.0)
    yield from _blocks("v", encoder, projections="qkv")
    yield from _norm("v.post_ln", width)
    yield from _linear("mm.0", 4 * width, 4 * width)
    yield from _linear("mm.2", 4 * width, text_width)


def _whisper(encoder: Projector) -> Iterator[Part]:
    width, text_width = encoder.width, encoder.text_width
    for layer, channels in ((1, MEL_BINS), (2, width)):
        yield _filters(f"a.conv1d.{layer}.weight", 3, channels, width)
        yield vector(f"a.conv1d.{layer}.bias", 1, width, mean=0.0)
    yield vector("a.position_embd.weight", width, encoder.positions, mean=0.0)
    yield from (part for part in _blocks("a", encoder) if not part.tensor.name.endswith("attn_k.bias"))
    yield from _norm("a.post_ln", width)
    yield from _linear("mm.a.fc", width, text_width)


def _images(size: int, patch: int) -> dict[str, Value]:
    return {"image_size": size, "patch_size": patch, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


# Those of Gemma 3 12B, Gemma 4 26B, Qwen 3.5 9B and Qwen2-Audio, whose encoder is Whisper large's.
TRUE_PROJECTORS = {
    "gemma3": Projector("gemma3", "vision", _gemma3, 27, 16, 72, 4304, 64 * 64, 3840, _images(896, 14)),
    "gemma4": Projector("gemma4v", "vision", _gemma4, 27, 16, 72, 4304, 10240, 2816, _images(224, 16)),
    "qwen3vl": Projector("qwen3vl_merger", "vision", _qwen3vl, 27, 16, 72, 4304, 48 * 48, 4096,
                         {**_images(768, 16), "spatial_merge_size": 2}),
    "whisper": Projector("qwen2a", "audio", _whisper, 32, 20, 64, 5120, 1500, 4096,
                         {"num_mel_bins": MEL_BINS}),
}  # fmt: skip


def _tiny(name: str) -> Projector:
    """Patches and heads keep their sizes. Like 4,304, the hidden width is no multiple of 32."""
    tiny = replace(TRUE_PROJECTORS[name], layers=2, heads=2, hidden=208)
    if name == "gemma3":
        return replace(tiny, positions=16 * 16, settings=_images(224, 14))
    return replace(tiny, positions=256) if name == "gemma4" else tiny


PROJECTORS = {**TRUE_PROJECTORS, **{f"tiny-{name}": _tiny(name) for name in TRUE_PROJECTORS}}

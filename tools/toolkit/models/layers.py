"""A layer of a generated model, and the groups of tensors that many architectures share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from toolkit.models import ggml
from toolkit.models.parts import Matrix, Part, Vector, matrix, vector
from toolkit.models.quants import Quant
from toolkit.models.shapes import CONVOLUTION_WIDTH, Shape

QUERY_KEY_GAIN = 1.4  # scores then have a deviation near 2: attention is neither flat nor one-hot


@dataclass(frozen=True)
class Layer:
    shape: Shape
    quant: Quant
    index: int

    @property
    def sensitive(self) -> ggml.TensorType:
        return self.quant.sensitive if self.index % 2 else self.quant.most

    def matrix(self, name: str, *size: int, kind: ggml.TensorType | None = None, gain: float = 1.0) -> Matrix:
        return matrix(f"blk.{self.index}.{name}.weight", kind or self.quant.most, *size, gain=gain)

    def vector(self, name: str, *size: int, mean: float, spread: float = 0.25) -> Vector:
        return vector(f"blk.{self.index}.{name}", *size, mean=mean, spread=spread)

    def norm(self, name: str, *size: int, mean: float = 1.0) -> Vector:
        return self.vector(f"{name}.weight", *(size or [self.shape.width]), mean=mean)

    def bias(self, name: str, *size: int) -> Vector:
        return self.vector(f"{name}.bias", *size, mean=0.0)


def attention(layer: Layer, gated: bool = False, gain: float = 1.0) -> Iterator[Part]:
    shape = layer.shape
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    yield layer.matrix("attn_q", shape.width, queries * (2 if gated else 1), gain=QUERY_KEY_GAIN)
    yield layer.matrix("attn_k", shape.width, keys, gain=QUERY_KEY_GAIN)
    yield layer.matrix("attn_v", shape.width, keys, kind=layer.sensitive)
    yield layer.matrix("attn_output", queries, shape.width, gain=gain)


def attention_biases(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    for name, heads in (("q", shape.heads), ("k", shape.kv_heads), ("v", shape.kv_heads)):
        yield layer.bias(f"attn_{name}", heads * shape.head_size)


def head_norms(layer: Layer) -> Iterator[Part]:
    for name in "qk":
        yield layer.norm(f"attn_{name}_norm", layer.shape.head_size, mean=QUERY_KEY_GAIN)


def gated_ffn(layer: Layer, suffix: str, size: int, *count: int, gain: float = 1.0) -> Iterator[Part]:
    width = layer.shape.width
    yield layer.matrix(f"ffn_gate{suffix}", width, size, *count)
    yield layer.matrix(f"ffn_up{suffix}", width, size, *count)
    yield layer.matrix(f"ffn_down{suffix}", size, width, *count, kind=layer.sensitive, gain=gain)


def experts(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    yield layer.matrix("ffn_gate_inp", shape.width, shape.experts, kind=ggml.F32)
    yield from gated_ffn(layer, "_exps", shape.ffn, shape.experts)


def biased_experts(layer: Layer) -> Iterator[Part]:
    """With a bias on the choice, and one shared expert."""
    yield from experts(layer)
    yield from gated_ffn(layer, "_shexp", layer.shape.ffn)
    yield layer.bias("exp_probs_b", layer.shape.experts)


def decay(layer: Layer, *size: int) -> Iterator[Part]:
    """A state keeps from about 0.5 to 0.99 of itself at each token."""
    yield layer.vector("ssm_dt.bias", size[-1], mean=-2.0, spread=1.0)
    yield layer.vector("ssm_a", *size, mean=-1.0, spread=0.9)


def mamba2(layer: Layer) -> Iterator[Part]:
    shape, state = layer.shape, layer.shape.recurrence
    assert state
    yield layer.norm("attn_norm")
    yield layer.matrix("ssm_in", shape.width, state.inner + state.channels + state.heads)
    yield layer.matrix("ssm_conv1d", CONVOLUTION_WIDTH, state.channels, kind=ggml.F32)
    yield layer.bias("ssm_conv1d", state.channels)
    yield from decay(layer, 1, state.heads)
    yield layer.vector("ssm_d", 1, state.heads, mean=1.0)
    yield layer.norm("ssm_norm", state.inner // state.groups, state.groups)
    yield layer.matrix("ssm_out", state.inner, shape.width, kind=layer.sensitive)

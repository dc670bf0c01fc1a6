"""The tensors that llama.cpp expects of each architecture, scaled so that activations stay near 1."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Callable

from toolkit import gguf
from toolkit.parts import Constants, Matrix, NoisyIdentity, Part, RowStarts, Vector, matrix, vector
from toolkit.quants import Quant
from toolkit.shapes import CONVOLUTION_WIDTH, Shape
from toolkit.vocabulary import QUIET_TOKENS

QUERY_KEY_GAIN = 1.4  # scores then have a deviation near 2: attention is neither flat nor one-hot
LOGIT_GAIN = 3.0


@dataclass(frozen=True)
class Layer:
    shape: Shape
    quant: Quant
    index: int

    @property
    def sensitive(self) -> gguf.TensorType:
        return self.quant.sensitive if self.index % 2 else self.quant.most

    def matrix(self, name: str, *size: int, kind: gguf.TensorType | None = None, gain: float = 1.0) -> Matrix:
        return matrix(f"blk.{self.index}.{name}.weight", kind or self.quant.most, *size, gain=gain)

    def vector(self, name: str, *size: int, mean: float, spread: float = 0.25) -> Vector:
        return vector(f"blk.{self.index}.{name}", *size, mean=mean, spread=spread)

    def norm(self, name: str, *size: int, mean: float = 1.0) -> Vector:
        return self.vector(f"{name}.weight", *(size or [self.shape.width]), mean=mean)

    def bias(self, name: str, *size: int) -> Vector:
        return self.vector(f"{name}.bias", *size, mean=0.0)


def _attention(layer: Layer, gated: bool = False, gain: float = 1.0) -> Iterator[Part]:
    shape = layer.shape
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    yield layer.matrix("attn_q", shape.width, queries * (2 if gated else 1), gain=QUERY_KEY_GAIN)
    yield layer.matrix("attn_k", shape.width, keys, gain=QUERY_KEY_GAIN)
    yield layer.matrix("attn_v", shape.width, keys, kind=layer.sensitive)
    yield layer.matrix("attn_output", queries, shape.width, gain=gain)


def _attention_biases(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    for name, heads in (("q", shape.heads), ("k", shape.kv_heads), ("v", shape.kv_heads)):
        yield layer.bias(f"attn_{name}", heads * shape.head_size)


def _head_norms(layer: Layer) -> Iterator[Part]:
    for name in "qk":
        yield layer.norm(f"attn_{name}_norm", layer.shape.head_size, mean=QUERY_KEY_GAIN)


def _gated_ffn(layer: Layer, suffix: str, size: int, *experts: int, gain: float = 1.0) -> Iterator[Part]:
    width = layer.shape.width
    yield layer.matrix(f"ffn_gate{suffix}", width, size, *experts)
    yield layer.matrix(f"ffn_up{suffix}", width, size, *experts)
    yield layer.matrix(f"ffn_down{suffix}", size, width, *experts, kind=layer.sensitive, gain=gain)


def _experts(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    yield layer.matrix("ffn_gate_inp", shape.width, shape.experts, kind=gguf.F32)
    yield from _gated_ffn(layer, "_exps", shape.ffn, shape.experts)


def _llama_like(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    yield layer.norm("attn_norm")
    yield from _attention(layer)
    if shape.architecture == "qwen2":
        yield from _attention_biases(layer)
    if shape.architecture in ("qwen3", "qwen3moe", "gemma3"):
        yield from _head_norms(layer)
    if shape.architecture == "gemma3":
        yield layer.norm("post_attention_norm", mean=0.5)
        yield layer.norm("post_ffw_norm", mean=0.5)
    yield layer.norm("ffn_norm")
    yield from _experts(layer) if shape.experts else _gated_ffn(layer, "", shape.ffn)


def _phi3(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    projected = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    yield layer.norm("attn_norm")
    yield layer.matrix("attn_qkv", shape.width, projected, gain=QUERY_KEY_GAIN)
    yield layer.matrix("attn_output", shape.heads * shape.head_size, shape.width)
    yield layer.norm("ffn_norm")
    yield layer.matrix("ffn_up", shape.width, 2 * shape.ffn)
    yield layer.matrix("ffn_down", shape.ffn, shape.width, kind=layer.sensitive)


def _longrope_tables(shape: Shape) -> Iterator[Part]:
    pairs = shape.head_size // 2
    for name, step in (("short", 1 / 128), ("long", 1 / 2)):
        divisors = tuple(1 + step * pair for pair in range(pairs))
        yield Constants(gguf.Tensor(f"rope_factors_{name}.weight", gguf.F32, (pairs,)), divisors)


def _gemma4(layer: Layer) -> Iterator[Part]:
    shape, gemma = layer.shape, layer.shape.gemma4
    assert gemma
    slides = gemma.slides(layer.index)
    size = shape.head_size if slides else gemma.global_head_size
    keys = size * (shape.kv_heads if slides else gemma.global_kv_heads)
    yield layer.norm("attn_norm")
    yield layer.matrix("attn_q", shape.width, shape.heads * size)
    # This architecture does not divide its scores by the root of the head size.
    mean = QUERY_KEY_GAIN / math.sqrt(size)
    yield layer.vector("attn_q_norm.weight", size, mean=mean, spread=mean / 4)
    if layer.index < shape.layers - gemma.sharing_layers(shape.layers):
        yield layer.matrix("attn_k", shape.width, keys)
        yield layer.norm("attn_k_norm", size, mean=QUERY_KEY_GAIN)
        if slides or gemma.input_per_layer:  # the others take their keys, not yet rotated, as values
            yield layer.matrix("attn_v", shape.width, keys, kind=layer.sensitive)
    yield layer.matrix("attn_output", shape.heads * size, shape.width)
    yield layer.norm("post_attention_norm", mean=0.5)
    yield layer.norm("ffn_norm")
    yield from _gated_ffn(layer, "", shape.ffn)
    yield layer.norm("post_ffw_norm", mean=0.5)
    yield layer.vector("layer_output_scale.weight", 1, mean=0.9, spread=0.1)
    if gemma.input_per_layer:
        yield layer.matrix("inp_gate", shape.width, gemma.input_per_layer)
        yield layer.matrix("proj", gemma.input_per_layer, shape.width)
        yield layer.norm("post_norm", mean=0.5)


def _gemma4_tables(shape: Shape, quant: Quant) -> Iterator[Part]:
    gemma = shape.gemma4
    assert gemma
    pairs = gemma.global_head_size // 2
    divisors = tuple(1.0 if pair < pairs // 4 else 1e30 for pair in range(pairs))  # a quarter is rotated
    yield Constants(gguf.Tensor("rope_freqs.weight", gguf.F32, (pairs,)), divisors)
    if gemma.input_per_layer:
        inputs = gemma.input_per_layer * shape.layers
        gain = math.sqrt(shape.layers)
        yield matrix("per_layer_token_embd.weight", quant.most, inputs, shape.vocabulary, gain=gain)
        yield matrix("per_layer_model_proj.weight", gguf.BF16, shape.width, inputs)
        yield vector("per_layer_proj_norm.weight", gemma.input_per_layer)


def _decay(layer: Layer, *size: int) -> Iterator[Part]:
    """A state keeps from about 0.5 to 0.99 of itself at each token."""
    yield layer.vector("ssm_dt.bias", size[-1], mean=-2.0, spread=1.0)
    yield layer.vector("ssm_a", *size, mean=-1.0, spread=0.9)


def _qwen35(layer: Layer) -> Iterator[Part]:
    shape, state = layer.shape, layer.shape.recurrence
    assert state
    predicts = layer.index >= shape.layers
    yield layer.norm("attn_norm")
    if predicts or (layer.index + 1) % state.attention_period == 0:
        yield from _attention(layer, gated=True, gain=shape.layer_gain)
        yield from _head_norms(layer)
    else:
        yield layer.matrix("attn_qkv", shape.width, state.channels)
        yield layer.matrix("attn_gate", shape.width, state.inner)
        yield layer.matrix("ssm_conv1d", CONVOLUTION_WIDTH, state.channels, kind=gguf.F32)
        yield from _decay(layer, state.heads)
        yield layer.matrix("ssm_alpha", shape.width, state.heads, kind=gguf.BF16)
        yield layer.matrix("ssm_beta", shape.width, state.heads, kind=gguf.BF16)
        yield layer.norm("ssm_norm", state.size)
        yield layer.matrix("ssm_out", state.inner, shape.width, gain=shape.layer_gain)
    yield layer.norm("post_attention_norm")
    yield from _gated_ffn(layer, "", shape.ffn, gain=shape.layer_gain)
    if predicts:
        name = f"blk.{layer.index}.nextn.eh_proj.weight"
        yield NoisyIdentity(gguf.Tensor(name, gguf.Q8_0, (2 * shape.width, shape.width)), noise_gain=0.1)
        yield layer.norm("nextn.enorm")
        yield layer.norm("nextn.hnorm")


def _mamba2(layer: Layer) -> Iterator[Part]:
    shape, state = layer.shape, layer.shape.recurrence
    assert state
    yield layer.norm("attn_norm")
    yield layer.matrix("ssm_in", shape.width, state.inner + state.channels + state.heads)
    yield layer.matrix("ssm_conv1d", CONVOLUTION_WIDTH, state.channels, kind=gguf.F32)
    yield layer.bias("ssm_conv1d", state.channels)
    yield from _decay(layer, 1, state.heads)
    yield layer.vector("ssm_d", 1, state.heads, mean=1.0)
    yield layer.norm("ssm_norm", state.inner // state.groups, state.groups)
    yield layer.matrix("ssm_out", state.inner, shape.width, kind=layer.sensitive)


def _gpt_oss(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    yield layer.norm("attn_norm")
    yield from _attention(layer)
    yield from _attention_biases(layer)
    yield layer.bias("attn_output", shape.width)
    yield layer.vector("attn_sinks.weight", shape.heads, mean=2.0, spread=2.0)
    yield layer.norm("post_attention_norm")
    yield from _experts(layer)
    yield layer.bias("ffn_gate_inp", shape.experts)
    for name, size in (("gate", shape.ffn), ("up", shape.ffn), ("down", shape.width)):
        yield layer.bias(f"ffn_{name}_exps", size, shape.experts)


def _deepseek2(layer: Layer) -> Iterator[Part]:
    shape, latent = layer.shape, layer.shape.latent
    assert latent
    queries = shape.heads * (shape.head_size + latent.rotated)
    yield layer.norm("attn_norm")
    if latent.query_rank:
        yield layer.matrix("attn_q_a", shape.width, latent.query_rank)
        yield layer.norm("attn_q_a_norm", latent.query_rank)
        yield layer.matrix("attn_q_b", latent.query_rank, queries, gain=QUERY_KEY_GAIN)
    else:
        yield layer.matrix("attn_q", shape.width, queries, gain=QUERY_KEY_GAIN)
    yield layer.matrix("attn_kv_a_mqa", shape.width, latent.rank + latent.rotated)
    yield layer.norm("attn_kv_a_norm", latent.rank)
    gain = math.sqrt(shape.head_size / latent.rank)  # it is stored transposed, to act on the queries
    yield layer.matrix("attn_k_b", shape.head_size, latent.rank, shape.heads, gain=gain)
    yield layer.matrix("attn_v_b", latent.rank, shape.head_size, shape.heads)
    yield layer.matrix("attn_output", shape.heads * shape.head_size, shape.width)
    yield layer.norm("ffn_norm")
    if layer.index == 0:
        yield from _gated_ffn(layer, "", latent.dense_ffn)
        return
    yield from _experts(layer)
    yield from _gated_ffn(layer, "_shexp", shape.ffn * latent.shared_experts)
    if latent.expert_groups:
        yield layer.bias("exp_probs_b", shape.experts)


def _bert(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    yield from _attention(layer, gain=0.5)
    yield from _attention_biases(layer)
    yield layer.matrix("ffn_up", shape.width, shape.ffn)
    yield layer.bias("ffn_up", shape.ffn)
    yield layer.matrix("ffn_down", shape.ffn, shape.width, kind=layer.sensitive, gain=0.5)
    for name in ("attn_output", "ffn_down", "attn_output_norm", "layer_output_norm"):
        yield layer.bias(name, shape.width)
    yield layer.norm("attn_output_norm")
    yield layer.norm("layer_output_norm")


def _bert_tables(shape: Shape) -> Iterator[Part]:
    for name, rows in (("token_types", 2), ("position_embd", shape.context)):
        yield matrix(f"{name}.weight", gguf.F32, shape.width, rows, gain=math.sqrt(shape.width) / 2)
    yield vector("token_embd_norm.weight", shape.width)
    yield vector("token_embd_norm.bias", shape.width, mean=0.0)


LAYERS: dict[str, Callable[[Layer], Iterator[Part]]] = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "qwen3moe", "gemma3"), _llama_like),
    **dict.fromkeys(("gemma4", "gemma4-assistant"), _gemma4),
    "phi3": _phi3,
    "qwen35": _qwen35,
    "mamba2": _mamba2,
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek2,
    "bert": _bert,
}


def _layers(shape: Shape, quant: Quant) -> Iterator[Part]:
    kinds = itertools.cycle(quant.in_turn)
    for index in range(shape.layers + shape.mtp_layers):
        for part in LAYERS[shape.architecture](Layer(shape, quant, index)):
            if quant.in_turn and isinstance(part, Matrix) and part.tensor.type == quant.most:
                yield matrix(part.tensor.name, next(kinds), *part.tensor.shape, gain=part.gain)
            else:
                yield part


def _head(shape: Shape, quant: Quant) -> Matrix:
    table = (shape.width, shape.vocabulary)
    return matrix("output.weight", quant.sensitive, *table, gain=LOGIT_GAIN, quiet_rows=QUIET_TOKENS)


def parts(shape: Shape, quant: Quant) -> list[Part]:
    # Embeddings enter the first layer with a root mean square of 1. Gemma scales them up itself.
    gain = 1.0 if shape.architecture.startswith("gemma") else math.sqrt(shape.width)
    content = [
        matrix("token_embd.weight", quant.most, shape.width, shape.vocabulary, gain=gain),
        *_layers(shape, quant),
    ]
    if shape.architecture == "bert":
        return [*content, *_bert_tables(shape)]
    return [
        *content,
        *(_gemma4_tables(shape, quant) if shape.gemma4 else ()),
        *(_longrope_tables(shape) if shape.longrope else ()),
        vector("output_norm.weight", shape.width),
        _head(shape, quant),
    ]


def assistant_parts(shape: Shape, target: Shape, quant: Quant) -> list[Part]:
    """Gemma 4's draft model has no keys or values of its own. This one passes the start of the target's
    embedding on to the start of the target's head, and so guesses some of its tokens."""
    head = _head(target, quant)
    entry = gguf.Tensor("nextn.pre_projection.weight", gguf.Q8_0, (2 * target.width, shape.width))
    return [
        RowStarts(gguf.Tensor("token_embd.weight", head.tensor.type, (shape.width, shape.vocabulary)), head),
        NoisyIdentity(entry, noise_gain=0.1),
        *(part for part in _layers(shape, quant) if not re.search("attn_[kv]", part.tensor.name)),
        *_gemma4_tables(shape, quant),
        vector("output_norm.weight", shape.width),
        matrix("nextn.post_projection.weight", quant.most, shape.width, target.width),
    ]


def adapter_parts(shape: Shape, quant: Quant, rank: int) -> list[Part]:
    """A LoRA pair for each of the layers' weight matrices. At a scale of 1 it adds a third to each."""
    content: list[Part] = []
    for part in _layers(shape, replace(quant, most=gguf.F16, sensitive=gguf.F16, in_turn=())):
        if isinstance(part, Matrix) and part.tensor.type == gguf.F16:
            name, (inputs, outputs, *experts) = part.tensor.name, part.tensor.shape
            content.append(matrix(f"{name}.lora_a", quant.most, inputs, rank, *experts))
            content.append(matrix(f"{name}.lora_b", quant.most, rank, outputs, *experts, gain=part.gain / 3))
    return content

"""The tensors that llama.cpp expects of each architecture, scaled so that activations stay near 1."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Callable

from toolkit.models import deepseek, ggml, metis
from toolkit.models.layers import (
    QUERY_KEY_GAIN,
    Layer,
    attention,
    attention_biases,
    biased_experts,
    decay,
    experts,
    gated_ffn,
    head_norms,
    mamba2,
)
from toolkit.models.parts import Constants, Matrix, NoisyIdentity, Part, RowStarts, matrix, vector
from toolkit.models.quants import Quant
from toolkit.models.shapes import CONVOLUTION_WIDTH, RWKV_RANK, Shape
from toolkit.models.vocabulary import QUIET_TOKENS

LOGIT_GAIN = 3.0


def _llama_like(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    yield layer.norm("attn_norm")
    yield from attention(layer)
    if shape.architecture == "qwen2":
        yield from attention_biases(layer)
    if shape.architecture in ("qwen3", "qwen3moe", "gemma3"):
        yield from head_norms(layer)
    if shape.architecture == "gemma3":
        yield layer.norm("post_attention_norm", mean=0.5)
        yield layer.norm("post_ffw_norm", mean=0.5)
    yield layer.norm("ffn_norm")
    yield from experts(layer) if shape.experts else gated_ffn(layer, "", shape.ffn)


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
        yield Constants(ggml.Tensor(f"rope_factors_{name}.weight", ggml.F32, (pairs,)), divisors)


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
    yield from gated_ffn(layer, "", shape.ffn)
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
    yield Constants(ggml.Tensor("rope_freqs.weight", ggml.F32, (pairs,)), divisors)
    if gemma.input_per_layer:
        inputs = gemma.input_per_layer * shape.layers
        gain = math.sqrt(shape.layers)
        yield matrix("per_layer_token_embd.weight", quant.most, inputs, shape.vocabulary, gain=gain)
        yield matrix("per_layer_model_proj.weight", ggml.BF16, shape.width, inputs)
        yield vector("per_layer_proj_norm.weight", gemma.input_per_layer)


def _qwen35(layer: Layer) -> Iterator[Part]:
    shape, state = layer.shape, layer.shape.recurrence
    assert state
    predicts = layer.index >= shape.layers
    yield layer.norm("attn_norm")
    if predicts or (layer.index + 1) % state.attention_period == 0:
        yield from attention(layer, gated=True, gain=shape.layer_gain)
        yield from head_norms(layer)
    else:
        yield layer.matrix("attn_qkv", shape.width, state.channels)
        yield layer.matrix("attn_gate", shape.width, state.inner)
        yield layer.matrix("ssm_conv1d", CONVOLUTION_WIDTH, state.channels, kind=ggml.F32)
        yield from decay(layer, state.heads)
        yield layer.matrix("ssm_alpha", shape.width, state.heads, kind=ggml.BF16)
        yield layer.matrix("ssm_beta", shape.width, state.heads, kind=ggml.BF16)
        yield layer.norm("ssm_norm", state.size)
        yield layer.matrix("ssm_out", state.inner, shape.width, gain=shape.layer_gain)
    yield layer.norm("post_attention_norm")
    yield from gated_ffn(layer, "", shape.ffn, gain=shape.layer_gain)
    if predicts:
        name = f"blk.{layer.index}.nextn.eh_proj.weight"
        yield NoisyIdentity(ggml.Tensor(name, ggml.Q8_0, (2 * shape.width, shape.width)), noise_gain=0.1)
        yield layer.norm("nextn.enorm")
        yield layer.norm("nextn.hnorm")


def _granite_hybrid(layer: Layer) -> Iterator[Part]:
    yield from mamba2(layer) if layer.index % 2 else (layer.norm("attn_norm"), *attention(layer))
    yield layer.norm("ffn_norm")
    yield from gated_ffn(layer, "", layer.shape.ffn)


def _gpt_oss(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    yield layer.norm("attn_norm")
    yield from attention(layer)
    yield from attention_biases(layer)
    yield layer.bias("attn_output", shape.width)
    yield layer.vector("attn_sinks.weight", shape.heads, mean=2.0, spread=2.0)
    yield layer.norm("post_attention_norm")
    yield from experts(layer)
    yield layer.bias("ffn_gate_inp", shape.experts)
    for name, size in (("gate", shape.ffn), ("up", shape.ffn), ("down", shape.width)):
        yield layer.bias(f"ffn_{name}_exps", size, shape.experts)


def _minimax_01(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    inner = shape.heads * shape.head_size
    yield layer.norm("attn_norm")
    if (layer.index + 1) % shape.period == 0:
        yield from attention(layer)
    else:
        yield layer.matrix("attn_qkv", shape.width, 3 * inner)
        yield layer.norm("attn_norm_2", inner)
        yield layer.matrix("attn_gate", shape.width, inner)
        yield layer.matrix("attn_output", inner, shape.width)
    yield layer.norm("ffn_norm")
    yield from experts(layer)


def _minimax_m3(layer: Layer) -> Iterator[Part]:
    shape, indexer = layer.shape, layer.shape.indexer
    assert indexer
    yield layer.norm("attn_norm")
    yield from attention(layer)
    yield from head_norms(layer)
    for name, heads in (("q", indexer.heads), ("k", 1)):
        yield layer.matrix(f"indexer.{name}_proj", shape.width, heads * indexer.head_size)
        yield layer.norm(f"indexer.{name}_norm", indexer.head_size)
    yield layer.norm("ffn_norm")
    yield from biased_experts(layer)


def _arwkv7(layer: Layer) -> Iterator[Part]:
    width, rank = layer.shape.width, RWKV_RANK
    yield layer.norm("attn_norm")
    yield layer.vector("time_mix_lerp_fused.weight", width, 1, 1, 6, mean=0.5)
    for name in ("receptance", "key", "value", "output"):
        yield layer.matrix(f"time_mix_{name}", width, width)
    for name in "wavg":
        yield layer.matrix(f"time_mix_{name}1", width, rank)
        yield layer.matrix(f"time_mix_{name}2", rank, width)
    for name in ("w0", "a0", "v0", "k_k", "k_a", "r_k"):
        yield layer.vector(f"time_mix_{name}.weight", width, mean=0.25)
    yield layer.norm("time_mix_ln")
    yield layer.bias("time_mix_ln", width)
    yield layer.norm("ffn_norm")
    yield from gated_ffn(layer, "", layer.shape.ffn)


def _cogvlm(layer: Layer) -> Iterator[Part]:
    """Image tokens have weights of their own."""
    width, size = layer.shape.width, layer.shape.ffn
    yield layer.norm("attn_norm")
    yield layer.norm("ffn_norm")
    for attending, feeding in (("attn", "ffn"), ("vis_attn", "vis")):
        yield layer.matrix(f"{attending}_qkv", width, 3 * width, gain=QUERY_KEY_GAIN)
        yield layer.matrix(f"{attending}_output", width, width)
        yield layer.matrix(f"{feeding}_gate", width, size)
        yield layer.matrix(f"{feeding}_up", width, size)
        yield layer.matrix(f"{feeding}_down", size, width)


def _bert(layer: Layer) -> Iterator[Part]:
    shape = layer.shape
    yield from attention(layer, gain=0.5)
    yield from attention_biases(layer)
    yield layer.matrix("ffn_up", shape.width, shape.ffn)
    yield layer.bias("ffn_up", shape.ffn)
    yield layer.matrix("ffn_down", shape.ffn, shape.width, kind=layer.sensitive, gain=0.5)
    for name in ("attn_output", "ffn_down", "attn_output_norm", "layer_output_norm"):
        yield layer.bias(name, shape.width)
    yield layer.norm("attn_output_norm")
    yield layer.norm("layer_output_norm")


def _bert_tables(shape: Shape) -> Iterator[Part]:
    for name, rows in (("token_types", 2), ("position_embd", shape.context)):
        yield matrix(f"{name}.weight", ggml.F32, shape.width, rows, gain=math.sqrt(shape.width) / 2)
    yield vector("token_embd_norm.weight", shape.width)
    yield vector("token_embd_norm.bias", shape.width, mean=0.0)


LAYERS: dict[str, Callable[[Layer], Iterator[Part]]] = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "qwen3moe", "gemma3"), _llama_like),
    **dict.fromkeys(("gemma4", "gemma4-assistant"), _gemma4),
    "phi3": _phi3,
    "qwen35": _qwen35,
    "mamba2": mamba2,
    "granitehybrid": _granite_hybrid,
    "gpt-oss": _gpt_oss,
    **dict.fromkeys(("deepseek2", "deepseek32", "mistral4"), deepseek.latent_layer),
    **dict.fromkeys(("deepseek4", "deepseek41"), deepseek.compressed_layer),
    "minimax-01": _minimax_01,
    "minimax-m3": _minimax_m3,
    "metis16": metis.layer_parts,
    "arwkv7": _arwkv7,
    "cogvlm": _cogvlm,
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
        *(deepseek.head_mixer(shape) if shape.architecture == "deepseek4" else ()),
        *(metis.tables(shape) if shape.architecture == "metis16" else ()),
        vector("output_norm.weight", shape.width),
        _head(shape, quant),
    ]


def assistant_parts(shape: Shape, target: Shape, quant: Quant) -> list[Part]:
    """Gemma 4's draft model has no keys or values of its own. This one passes the start of the target's
    embedding on to the start of the target's head, and so guesses some of its tokens."""
    head = _head(target, quant)
    entry = ggml.Tensor("nextn.pre_projection.weight", ggml.Q8_0, (2 * target.width, shape.width))
    return [
        RowStarts(ggml.Tensor("token_embd.weight", head.tensor.type, (shape.width, shape.vocabulary)), head),
        NoisyIdentity(entry, noise_gain=0.1),
        *(part for part in _layers(shape, quant) if not re.search("attn_[kv]", part.tensor.name)),
        *_gemma4_tables(shape, quant),
        vector("output_norm.weight", shape.width),
        matrix("nextn.post_projection.weight", quant.most, shape.width, target.width),
    ]


def adapter_parts(shape: Shape, quant: Quant, rank: int) -> list[Part]:
    """A LoRA pair for each of the layers' weight matrices. At a scale of 1 it adds a third to each."""
    content: list[Part] = []
    for part in _layers(shape, replace(quant, most=ggml.F16, sensitive=ggml.F16, in_turn=())):
        if isinstance(part, Matrix) and part.tensor.type == ggml.F16:
            name, (inputs, outputs, *count) = part.tensor.name, part.tensor.shape
            content.append(matrix(f"{name}.lora_a", quant.most, inputs, rank, *count))
            content.append(matrix(f"{name}.lora_b", quant.most, rank, outputs, *count, gain=part.gain / 3))
    return content

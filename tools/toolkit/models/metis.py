"""The tensors of Metis, which passes over its layers twice and routes each pass to other experts."""

from __future__ import annotations

from collections.abc import Iterator

from toolkit.models import ggml
from toolkit.models.layers import QUERY_KEY_GAIN, Layer, gated_ffn, mamba2
from toolkit.models.parts import Part, matrix, vector
from toolkit.models.shapes import METIS_PASSES, METIS_SIZE, STREAMS, Shape


def _attention(layer: Layer) -> Iterator[Part]:
    shape, width = layer.shape, layer.shape.width
    projected = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    yield layer.norm("attn_norm")
    yield layer.matrix("attn_qkv", width, projected, gain=QUERY_KEY_GAIN)
    yield layer.matrix("attn_output", shape.heads * shape.head_size, width)
    yield layer.matrix("attn_pass_lora_down", width, METIS_SIZE)
    yield layer.matrix("attn_pass_lora_up", METIS_SIZE, projected)
    yield layer.vector("attn_pass_gate.weight", METIS_PASSES, mean=0.5)


def layer_parts(layer: Layer) -> Iterator[Part]:
    shape, width = layer.shape, layer.shape.width
    if layer.index >= shape.layers // METIS_PASSES:  # llama.cpp counts a layer once for each pass
        return
    for name in ("attn", "ffn"):
        yield layer.vector(f"hc_{name}_mix.weight", STREAMS, STREAMS, METIS_PASSES, mean=0.25)
        yield layer.vector(f"hc_{name}_read.weight", STREAMS, METIS_PASSES, mean=0.25)
        yield layer.vector(f"hc_{name}_write.weight", STREAMS, METIS_PASSES, mean=1.0)
    yield from mamba2(layer) if layer.index % 2 else _attention(layer)
    yield layer.norm("ffn_norm")
    yield layer.matrix("ffn_latent_down", width, width)
    yield layer.matrix("ffn_latent_up", width, width)
    yield layer.matrix("ffn_gate_inp", width + METIS_SIZE, shape.experts, kind=ggml.F32)
    yield layer.bias("ffn_gate_inp", shape.experts)
    yield layer.bias("exp_probs_b", shape.experts)
    yield layer.matrix("ffn_exp_embd", METIS_SIZE, shape.experts, kind=ggml.F32)
    yield layer.matrix("ffn_gate_up_exps", width, 2 * shape.ffn, shape.experts)
    yield layer.matrix("ffn_down_exps", shape.ffn, width, shape.experts)
    yield from gated_ffn(layer, "_shexp", shape.ffn)


def tables(shape: Shape) -> Iterator[Part]:
    """The memory of earlier passes, and the head that says whether a token takes another."""
    width, size = shape.width, METIS_SIZE
    plain = {
        "stream_embd": (STREAMS, width),
        "depth_mem_state_write": (width, size),
        "depth_mem_meta_write": (size + 3, size),
        "depth_mem_entry_bias": (size, 2 * METIS_PASSES),
        "depth_mem_route_hist": (size, size),
        "cont_hidden_route": (size, size),
    }
    for name in ("depth_mem_route", "cont_hidden"):
        plain.update({f"{name}_{part}": (width, size) for part in ("state", "retr", "diff")})
        yield vector(f"{name}.bias", size, mean=0.0)
    biased = {
        "depth_mem_query": (width, size),
        "depth_mem_key": (size, size),
        "depth_mem_value": (size, size),
        "depth_mem_out": (size, width),
        "depth_mem_stream_gate": (width, STREAMS),
    }
    yield from (matrix(f"{name}.weight", ggml.F32, *sides) for name, sides in {**plain, **biased}.items())
    yield from (vector(f"{name}.bias", sides[1], mean=0.0) for name, sides in biased.items())
    yield matrix("cont_output.weight", ggml.F32, size, 1)
    yield vector("cont_output.bias", 1, mean=4.0)  # every token does

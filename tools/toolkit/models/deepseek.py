"""The tensors of DeepSeek's architectures, from 2 to 4.1. Mistral 4 has those of DeepSeek 2."""

from __future__ import annotations

import math
from collections.abc import Iterator

from toolkit.models import ggml
from toolkit.models.layers import QUERY_KEY_GAIN, Layer, biased_experts, experts, gated_ffn
from toolkit.models.parts import Part, matrix, vector
from toolkit.models.shapes import STREAMS, Shape

OVERLAPPING_RATIO = 4  # DeepSeek 4 pools such blocks with the ones before them, and indexes them


def _indexer_queries(layer: Layer, rank: int) -> Iterator[Part]:
    shape, indexer = layer.shape, layer.shape.indexer
    assert indexer
    yield layer.matrix("indexer.attn_q_b", rank, indexer.heads * indexer.head_size)
    yield layer.matrix("indexer.proj", shape.width, indexer.heads, kind=ggml.F32)


def _indexer_keys(layer: Layer, inputs: int) -> Iterator[Part]:
    indexer = layer.shape.indexer
    assert indexer
    yield layer.matrix("indexer.attn_k", inputs, indexer.head_size)
    yield layer.norm("indexer.k_norm", indexer.head_size)


def latent_layer(layer: Layer) -> Iterator[Part]:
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
    if shape.indexer:
        yield from _indexer_queries(layer, latent.query_rank)
        yield from _indexer_keys(layer, shape.width)
        yield layer.bias("indexer.k_norm", shape.indexer.head_size)
    yield layer.norm("ffn_norm")
    if layer.index == 0:
        yield from gated_ffn(layer, "", latent.dense_ffn)
        return
    yield from experts(layer)
    yield from gated_ffn(layer, "_shexp", shape.ffn * latent.shared_experts)
    if latent.expert_groups:
        yield layer.bias("exp_probs_b", shape.experts)


def _stream_mixer(name: str, width: int, mixes: int, scales: int) -> Iterator[Part]:
    yield matrix(f"{name}_fn.weight", ggml.F32, STREAMS * width, mixes)
    yield vector(f"{name}_base.weight", mixes, mean=0.0)
    yield vector(f"{name}_scale.weight", scales)


def head_mixer(shape: Shape) -> Iterator[Part]:
    """It joins DeepSeek 4's residual streams for the output head."""
    return _stream_mixer("output_hc", shape.width, STREAMS, 1)


def _hyper_connected(layer: Layer) -> Iterator[Part]:
    """What every layer of DeepSeek 4 and 4.1 has. Its keys are also its values."""
    shape, compression = layer.shape, layer.shape.compression
    assert compression
    queries, rank, groups = shape.heads * shape.head_size, compression.rank, compression.output_groups
    yield layer.norm("attn_norm")
    yield layer.matrix("attn_q_a", shape.width, rank)
    yield layer.norm("attn_q_a_norm", rank)
    yield layer.matrix("attn_q_b", rank, queries)
    yield layer.matrix("attn_kv", shape.width, shape.head_size)
    yield layer.norm("attn_kv_a_norm", shape.head_size, mean=QUERY_KEY_GAIN)
    yield layer.vector("attn_sinks.weight", shape.heads, mean=2.0, spread=2.0)
    yield layer.matrix("attn_output_a", queries // groups, rank * groups)
    yield layer.matrix("attn_output_b", rank * groups, shape.width)
    yield layer.norm("ffn_norm")
    yield from biased_experts(layer)
    for name in ("attn", "ffn"):
        yield from _stream_mixer(f"blk.{layer.index}.hc_{name}", shape.width, (2 + STREAMS) * STREAMS, 3)


def _compressor(layer: Layer, name: str, size: int, ratio: int) -> Iterator[Part]:
    outputs = size * (2 if ratio == OVERLAPPING_RATIO else 1)
    yield layer.matrix(f"{name}_compressor_kv", layer.shape.width, outputs)
    yield layer.norm(f"{name}_compressor_norm", size, mean=QUERY_KEY_GAIN)
    if ratio > 1:
        yield layer.matrix(f"{name}_compressor_gate", layer.shape.width, outputs)
    if layer.shape.architecture == "deepseek4":
        yield layer.vector(f"{name}_compressor_ape.weight", outputs, ratio, mean=0.0)


def compressed_layer(layer: Layer) -> Iterator[Part]:
    shape, compression, indexer = layer.shape, layer.shape.compression, layer.shape.indexer
    assert compression and indexer
    ratio = compression.ratio(layer.index)
    yield from _hyper_connected(layer)
    if ratio:
        yield from _compressor(layer, "attn", shape.head_size, ratio)
    if ratio and shape.architecture == "deepseek41":
        yield from _indexer_queries(layer, compression.rank)
        yield from _indexer_keys(layer, shape.head_size)
    elif ratio == OVERLAPPING_RATIO:
        yield from _indexer_queries(layer, compression.rank)
        yield from _compressor(layer, "indexer", indexer.head_size, ratio)

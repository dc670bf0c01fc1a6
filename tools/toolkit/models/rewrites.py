"""Changes to the weights of a Llama model that keep its function."""

from __future__ import annotations

import math
from dataclasses import replace

from toolkit.models.checkpoint import Array
from toolkit.models.smollm2 import Llama

K_BLOCK = 256


def with_head(model: Llama) -> Llama:
    """Gives it an output head of its own, which can change while the embeddings stay."""
    return replace(model, tensors={**model.tensors, "output.weight": model.tensors["token_embd.weight"]})


def with_outliers(model: Llama, factor: float) -> Llama:
    """Multiplies one input channel in each K block by `factor`, and divides the weights that it meets.

    Only attention's output projection is left out, since its input comes from the cache.
    """
    tensors = {name: values.copy() for name, values in model.tensors.items()}
    sources = {"output_norm": ["output"]}
    for layer in range(model.shape.layers):
        for source, readers in (
            ("attn_norm", ("attn_q", "attn_k", "attn_v")),
            ("ffn_norm", ("ffn_gate", "ffn_up")),
            ("ffn_up", ("ffn_down",)),
        ):
            sources[f"blk.{layer}.{source}"] = [f"blk.{layer}.{reader}" for reader in readers]
    channels = slice(5, None, K_BLOCK)
    for source, names in sources.items():
        tensors[f"{source}.weight"][channels] *= factor
        for name in names:
            tensors[f"{name}.weight"][:, channels] /= factor
    return replace(model, tensors=tensors)


def padded(model: Llama) -> Llama:
    """Adds channels and heads of zeros, until every row is a whole number of K blocks.

    The norms then divide by more channels, which their gains and epsilon make up for.
    """
    import numpy as np

    old = model.shape
    group = old.heads // old.kv_heads
    kv_heads = old.kv_heads
    while kv_heads * group * old.head_size % K_BLOCK:
        kv_heads += 1
    new = replace(old, width=old.width + -old.width % K_BLOCK, heads=kv_heads * group, kv_heads=kv_heads)
    share = old.width / new.width
    queries, keys = new.heads * new.head_size, new.kv_heads * new.head_size
    shapes = {
        "attn_q": (queries, new.width),
        "attn_k": (keys, new.width),
        "attn_v": (keys, new.width),
        "attn_output": (new.width, queries),
        "ffn_down": (new.width, new.ffn),
    }

    def pad(name: str, values: Array) -> Array:
        shape = shapes.get(name.split(".")[-2], (*values.shape[:-1], new.width))
        wider = np.pad(values, [(0, size - have) for size, have in zip(shape, values.shape)])
        return wider * np.float32(math.sqrt(share)) if values.ndim == 1 else wider

    tensors = {name: pad(name, values) for name, values in model.tensors.items()}
    return replace(model, shape=new, epsilon=model.epsilon * share, tensors=tensors)

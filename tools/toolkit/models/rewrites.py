"""Changes to the weights of a Llama model that keep its function."""

from __future__ import annotations

import math
from dataclasses import replace

from toolkit.models.checkpoint import Array
from toolkit.models.smollm2 import Llama

K_BLOCK = 256
GROUP = 32
OUTLIERS = slice(5, None, K_BLOCK)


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
    for source, names in sources.items():
        tensors[f"{source}.weight"][OUTLIERS] *= factor
        for name in names:
            tensors[f"{name}.weight"][:, OUTLIERS] /= factor
    return replace(model, tensors=tensors)


def with_unread_outliers(model: Llama, factor: float) -> Llama:
    """Ends each K block with a group of new channels whose weights are zeros, and puts an outlier there.

    A format with a minimum holds zeros exactly only as a whole group. The outlier is a copy of another
    channel, times `factor`. The residual stream has it so faint that the norms hardly see it.
    """
    import numpy as np

    kept, faint = K_BLOCK - GROUP, 1 / 64
    old = model.shape
    wide = padded(model, *(math.ceil(size / kept) * K_BLOCK for size in (old.width, old.ffn)))

    def spread(values: Array, axis: int, copied: float) -> Array:
        """Moves the padding into the K blocks. Each one's last channel becomes a copy, times `copied`."""
        places = np.arange(values.shape[axis])
        order = np.argsort(places % K_BLOCK >= kept, kind="stable").argsort()
        moved = np.moveaxis(values, axis, 0)[order]
        moved[K_BLOCK - 1 :: K_BLOCK] = moved[OUTLIERS] * copied
        return np.ascontiguousarray(np.moveaxis(moved, 0, axis))

    rows = {"attn_output": faint, "ffn_down": faint, "ffn_gate": 1, "ffn_up": factor}
    tensors = {}
    for name, values in wide.tensors.items():
        role = name.split(".")[-2]
        copied = factor / faint if values.ndim == 1 else faint if role == "token_embd" else 0
        moved = values if role == "attn_output" else spread(values, -1, copied)
        tensors[name] = spread(moved, 0, rows[role]) if role in rows else moved
    return replace(wide, tensors=tensors)


def padded(model: Llama, width: int = 0, ffn: int = 0) -> Llama:
    """Adds channels and heads of zeros, until every row is a whole number of K blocks, or the size given.

    The norms then divide by more channels, which their gains and epsilon make up for.
    """
    import numpy as np

    old = model.shape
    group = old.heads // old.kv_heads
    kv_heads = old.kv_heads
    while kv_heads * group * old.head_size % K_BLOCK:
        kv_heads += 1
    width = width or old.width + -old.width % K_BLOCK
    new = replace(old, width=width, ffn=ffn or old.ffn, heads=kv_heads * group, kv_heads=kv_heads)
    share = old.width / new.width
    queries, keys = new.heads * new.head_size, new.kv_heads * new.head_size
    shapes = {
        "attn_q": (queries, new.width),
        "attn_k": (keys, new.width),
        "attn_v": (keys, new.width),
        "attn_output": (new.width, queries),
        "ffn_gate": (new.ffn, new.width),
        "ffn_up": (new.ffn, new.width),
        "ffn_down": (new.width, new.ffn),
    }

    def pad(name: str, values: Array) -> Array:
        shape = shapes.get(name.split(".")[-2], (*values.shape[:-1], new.width))
        wider = np.pad(values, [(0, size - have) for size, have in zip(shape, values.shape)])
        return wider * np.float32(math.sqrt(share)) if values.ndim == 1 else wider

    tensors = {name: pad(name, values) for name, values in model.tensors.items()}
    return replace(model, shape=new, epsilon=model.epsilon * share, tensors=tensors)

"""Turns HuggingFaceTB/SmolLM2-135M-Instruct and its larger sibling of 360M into GGUF files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.errors import ToolError
from toolkit.models.checkpoint import (
    WEIGHTS,
    Array,
    Checkpoint,
    general_keys,
    kept_layers,
    read_json,
    read_tensors,
    write_model,
)
from toolkit.models.layout import Value
from toolkit.models.shapes import Shape

TITLE = "SmolLM2"
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIN_VOCABULARY = 256  # holds the control tokens and the single bytes, from which all others are merged
FILES = {
    "config.json": None,
    "tokenizer_config.json": None,
    "tokenizer.json": None,
    WEIGHTS: "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
}
LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def _shape(config: dict[str, Any], layers: int | None, vocabulary: int | None) -> Shape:
    if vocabulary and not MIN_VOCABULARY <= vocabulary <= config["vocab_size"]:
        raise ToolError(f"cannot keep {vocabulary} tokens: keep {MIN_VOCABULARY} to {config['vocab_size']}")
    return Shape(
        "llama",
        layers=kept_layers(TITLE, config, layers),
        width=config["hidden_size"],
        ffn=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=config["hidden_size"] // config["num_attention_heads"],
        vocabulary=vocabulary or config["vocab_size"],
        context=config["max_position_embeddings"],
        rope_base=float(config["rope_theta"]),
    )


def _tokenizer(source: Path, size: int) -> dict[str, Value]:
    """Tokens are numbered in the order of their merges, so the first `size` still spell every text."""
    tokenizer, settings = read_json(source / "tokenizer.json"), read_json(source / "tokenizer_config.json")
    ids = {token: number for token, number in tokenizer["model"]["vocab"].items() if number < size}
    merges = [pair for pair in tokenizer["model"]["merges"] if pair.replace(" ", "") in ids]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    normal, control = 1, 3
    roles = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.__getitem__),
        "tokenizer.ggml.token_type": [control if n in special else normal for n in range(len(ids))],
        "tokenizer.ggml.merges": merges,
        **{f"tokenizer.ggml.{role}_token_id": ids[settings[key]] for role, key in roles.items()},
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": settings["chat_template"],
    }


def _source_names(layers: int) -> dict[str, str]:
    """There is no output head: llama.cpp then uses the embeddings, as the model does."""
    names = {"token_embd.weight": "model.embed_tokens.weight", "output_norm.weight": "model.norm.weight"}
    for index in range(layers):
        for ours, theirs in LAYER_TENSORS.items():
            names[f"blk.{index}.{ours}.weight"] = f"model.layers.{index}.{theirs}.weight"
    return names


def _pair_rows(matrix: Array, head_size: int) -> Array:
    """Hugging Face rotates row i of a head with row i + head_size / 2; llama.cpp rotates neighbours."""
    return matrix.reshape(-1, 2, head_size // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


@dataclass(frozen=True)
class Llama:
    shape: Shape
    epsilon: float
    keys: Mapping[str, Value]  # those that do not follow from the two above
    tensors: Mapping[str, Array]

    def metadata(self) -> dict[str, Value]:
        return {**self.shape.metadata(self.epsilon), **self.keys}


def read_llama(repository: str, source: Path, layers: int | None, vocabulary: int | None) -> Llama:
    config = read_json(source / "config.json")
    shape = _shape(config, layers, vocabulary)
    keys = {**general_keys(repository, "apache-2.0", layers), **_tokenizer(source, shape.vocabulary)}
    tensors = read_tensors(source, _source_names(shape.layers), shape.vocabulary)
    for name, values in tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            tensors[name] = _pair_rows(values, shape.head_size)
    return Llama(shape, config["rms_norm_eps"], keys, tensors)


def _checkpoint(name: str, repository: str, files: Mapping[str, str | None]) -> Checkpoint:
    def write_f32(source: Path, path: Path, layers: int | None, vocabulary: int | None) -> None:
        model = read_llama(repository, source, layers, vocabulary)
        write_model(path, model.metadata(), model.tensors)

    return Checkpoint(name, TITLE, repository, files, write_f32)


SMOLLM2 = _checkpoint("smollm2", REPOSITORY, FILES)
SMOLLM2_360M = _checkpoint(
    "smollm2-360m",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    {**FILES, WEIGHTS: "e6bffe7435d7ddc10fd3b9a9efd429dafbacb1cb17015fb5562664e7532bf86e"},
)

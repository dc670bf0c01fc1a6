"""Turns the encoder sentence-transformers/all-MiniLM-L6-v2 into GGUF files."""

from __future__ import annotations

from pathlib import Path

from toolkit.errors import ToolError
from toolkit.models.checkpoint import (
    WEIGHTS,
    Checkpoint,
    general_keys,
    kept_layers,
    read_json,
    read_tensors,
    write_model,
)
from toolkit.models.layout import Value
from toolkit.models.shapes import Shape

TITLE = "MiniLM"
REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
FILES = {
    "config.json": None,
    "vocab.txt": "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3",
    WEIGHTS: "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
}
TABLES = {"token_embd": "word", "token_types": "token_type", "position_embd": "position"}
LAYER_TENSORS = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
ROLES = {
    "[PAD]": "padding",
    "[UNK]": "unknown",
    "[CLS]": "bos",
    "[SEP]": "seperator",  # llama.cpp's spelling
    "[MASK]": "mask",
}


def _spelling(piece: str) -> str:
    """WordPiece marks the pieces that continue a word, and llama.cpp those that start one."""
    if piece.startswith("##"):
        return piece[2:]
    return piece if piece.startswith("[") and piece.endswith("]") else "\u2581" + piece


def _tokenizer(source: Path) -> dict[str, Value]:
    pieces = (source / "vocab.txt").read_text(encoding="utf-8").rstrip("\n").split("\n")
    normal, control = 1, 3
    return {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": list(map(_spelling, pieces)),
        "tokenizer.ggml.token_type": [control if piece in ROLES else normal for piece in pieces],
        **{f"tokenizer.ggml.{role}_token_id": pieces.index(piece) for piece, role in ROLES.items()},
    }


def _source_names(layers: int) -> dict[str, str]:
    modules = {"token_embd_norm": "embeddings.LayerNorm"}
    for index in range(layers):
        for ours, theirs in LAYER_TENSORS.items():
            modules[f"blk.{index}.{ours}"] = f"encoder.layer.{index}.{theirs}"
    return {
        **{f"{ours}.weight": f"embeddings.{theirs}_embeddings.weight" for ours, theirs in TABLES.items()},
        **{
            f"{ours}.{end}": f"{theirs}.{end}"
            for ours, theirs in modules.items()
            for end in ("weight", "bias")
        },
    }


def _write_f32(source: Path, path: Path, layers: int | None, vocabulary: int | None) -> None:
    config = read_json(source / "config.json")
    if vocabulary:
        raise ToolError("cannot cut MiniLM's vocabulary: its first tokens do not spell every text")
    heads = config["num_attention_heads"]
    shape = Shape(
        "bert",
        layers=kept_layers(TITLE, config, layers),
        width=config["hidden_size"],
        ffn=config["intermediate_size"],
        heads=heads,
        kv_heads=heads,
        head_size=config["hidden_size"] // heads,
        vocabulary=config["vocab_size"],
        context=config["max_position_embeddings"],
    )
    metadata = {
        **shape.metadata(config["layer_norm_eps"]),
        **general_keys(REPOSITORY, "apache-2.0", layers),
        **_tokenizer(source),
    }
    write_model(path, metadata, read_tensors(source, _source_names(shape.layers), shape.vocabulary))


MINILM = Checkpoint("minilm", TITLE, REPOSITORY, FILES, _write_f32)

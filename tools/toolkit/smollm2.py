"""Turns HuggingFaceTB/SmolLM2-135M-Instruct into GGUF files."""

from __future__ import annotations

import json
import struct
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

from toolkit import gguf
from toolkit.download import download
from toolkit.errors import ToolError, note
from toolkit.files import locked, replacing
from toolkit.host import capture, clean_environment, program
from toolkit.quants import COMMON_QUANTS, QUANTS
from toolkit.shapes import Shape, file_name

NAME = "smollm2"
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "model.safetensors"
EMBEDDINGS = "token_embd.weight"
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


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _shape(config: dict[str, Any], layers: int | None, vocabulary: int | None) -> Shape:
    if layers and layers > config["num_hidden_layers"]:
        raise ToolError(f"cannot keep {layers} layers: SmolLM2 has {config['num_hidden_layers']}")
    if vocabulary and not MIN_VOCABULARY <= vocabulary <= config["vocab_size"]:
        raise ToolError(f"cannot keep {vocabulary} tokens: keep {MIN_VOCABULARY} to {config['vocab_size']}")
    return Shape(
        "llama",
        layers=layers or config["num_hidden_layers"],
        width=config["hidden_size"],
        ffn=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=config["hidden_size"] // config["num_attention_heads"],
        vocabulary=vocabulary or config["vocab_size"],
        context=config["max_position_embeddings"],
        rope_base=float(config["rope_theta"]),
    )


def _tokenizer(source: Path, size: int) -> dict[str, gguf.Value]:
    """Tokens are numbered in the order of their merges, so the first `size` still spell every text."""
    tokenizer, settings = _json(source / "tokenizer.json"), _json(source / "tokenizer_config.json")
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
    names = {EMBEDDINGS: "model.embed_tokens.weight", "output_norm.weight": "model.norm.weight"}
    for index in range(layers):
        for ours, theirs in LAYER_TENSORS.items():
            names[f"blk.{index}.{ours}.weight"] = f"model.layers.{index}.{theirs}.weight"
    return names


def _read_f32(file: BinaryIO, start: int, entry: dict[str, Any]) -> bytearray:
    begin, end = entry["data_offsets"]
    file.seek(start + begin)
    halves = file.read(end - begin)
    if entry["dtype"] != "BF16" or len(halves) != end - begin:
        raise ValueError("a tensor is cut short or is not BF16")
    data = bytearray(2 * len(halves))
    data[2::4], data[3::4] = halves[0::2], halves[1::2]
    return data


def _pair_rows(data: bytearray, row_bytes: int, head_size: int) -> bytearray:
    """Hugging Face rotates row i of a head with row i + head_size / 2; llama.cpp rotates neighbours."""
    rows = [data[start : start + row_bytes] for start in range(0, len(data), row_bytes)]
    half = head_size // 2
    heads = range(0, len(rows), head_size)
    return bytearray().join(rows[head + i] + rows[head + half + i] for head in heads for i in range(half))


def _write_f32(source: Path, path: Path, layers: int | None, vocabulary: int | None) -> None:
    config = _json(source / "config.json")
    shape = _shape(config, layers, vocabulary)
    metadata = {
        **shape.metadata(config["rms_norm_eps"]),
        "general.name": REPOSITORY.split("/")[1] + (f" (first {layers} layers)" if layers else ""),
        "general.license": "apache-2.0",
        "general.file_type": QUANTS["f32"].file_type,
        **_tokenizer(source, shape.vocabulary),
    }
    with (source / WEIGHTS).open("rb") as weights, path.open("wb") as file:
        (length,) = struct.unpack("<Q", weights.read(8))
        index = json.loads(weights.read(min(length, 1 << 24)))
        entries = {ours: index[theirs] for ours, theirs in _source_names(shape.layers).items()}
        entries[EMBEDDINGS]["shape"][0] = shape.vocabulary
        tensors = [
            gguf.Tensor(name, gguf.F32, tuple(entry["shape"][::-1])) for name, entry in entries.items()
        ]
        layout = gguf.lay_out(metadata, tensors)
        file.write(layout.header)
        for tensor, offset in zip(tensors, layout.offsets):
            data = _read_f32(weights, 8 + length, entries[tensor.name])
            if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
                data = _pair_rows(data, tensor.row_bytes, shape.head_size)
            file.seek(offset)
            file.write(memoryview(data)[: tensor.rows * tensor.row_bytes])
        file.truncate(layout.size)


def convert(
    path: Path, models: Path, host: Path, quant: str, layers: int | None = None, vocabulary: int | None = None
) -> None:
    """Writes the model to `path`. The download stays under `models` for the next conversion."""
    if quant not in COMMON_QUANTS:
        raise ToolError(f"{quant} is for generated models; SmolLM2 comes as {', '.join(COMMON_QUANTS)}")
    source = models / "smollm2-source"
    with locked(source):
        for name, digest in FILES.items():
            download(REPOSITORY, name, source, digest)
    note(f"Converting SmolLM2 to {path}")
    with replacing(path) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
        exact = draft if quant == "f32" else Path(scratch) / "f32.gguf"
        try:
            _write_f32(source, exact, layers, vocabulary)
        except (KeyError, TypeError, ValueError, struct.error) as error:
            raise ToolError(
                f"the files in {source} are damaged ({error!r}). Delete them and try again."
            ) from error
        if exact != draft:
            capture([program(host, "llama-quantize"), exact, draft, quant.upper()], clean_environment())


def converted(
    models: Path, host: Path, quant: str, layers: int | None = None, vocabulary: int | None = None
) -> Path:
    path = models / file_name(NAME, quant, layers, vocabulary)
    if not path.is_file():
        convert(path, models, host, quant, layers, vocabulary)
    return path

"""Places tensors in a GGUF file.

The gguf package writes the header. The callers write the tensors, at these offsets: the package takes each as
one array, in order, where the generator streams them from several processes.
"""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union

from toolkit.models import ggml

Value = Union[bool, int, float, str, Sequence[int], Sequence[float], Sequence[str]]


@dataclass(frozen=True)
class Layout:
    """A file is `header`, then each tensor's bytes at its offset, with zeros between and up to `size`."""

    header: bytes
    offsets: list[int]
    size: int


def lay_out(metadata: Mapping[str, Value], tensors: Sequence[ggml.Tensor]) -> Layout:
    import gguf

    keys = dict(metadata)
    writer: Any = gguf.GGUFWriter(None, str(keys.pop("general.architecture")))
    for key, value in keys.items():
        # llama.cpp reads a single integer as uint32, where the package would write int32.
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        # Given the type of an array's items, the package does not check each of a vocabulary's tokens.
        items = gguf.GGUFValueType.get_type(value[0]) if isinstance(value, (list, tuple)) else None
        writer.add_key_value(key, value, kind, items)
    for tensor in tensors:
        # The type goes by its number, since the package may not know the newest ones.
        writer.add_tensor_info(tensor.name, tensor.shape[::-1], None, tensor.size, tensor.type.number)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "header.gguf")
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header = path.read_bytes()
    sizes = [len(header), *(tensor.size for tensor in tensors)]
    *offsets, end = itertools.accumulate(writer.ggml_pad(size, writer.data_alignment) for size in sizes)
    return Layout(header, offsets, end)

"""The host's quantizers and dequantizers, called in its libggml-base."""

from __future__ import annotations

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from toolkit.models import ggml
from toolkit.models.checkpoint import Array
from toolkit.setup.build import cores

SINCE_GGML_1 = (ggml.F8_E4M3, ggml.Q2_0)
ROWS_AT_ONCE = 64


class _Traits(ctypes.Structure):
    """The start of ggml_type_traits."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("sizes", ctypes.c_int64 * 3),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


class Quantizer:
    def __init__(self, host: Path) -> None:
        self._library = library = ctypes.CDLL(str(host / "lib" / "libggml-base.so"))
        library.ggml_version.restype = ctypes.c_char_p
        library.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
        library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]

    def has(self, kind: ggml.TensorType) -> bool:
        return kind not in SINCE_GGML_1 or not self._library.ggml_version().startswith(b"0.")

    def quantized(self, kind: ggml.TensorType, matrix: Array) -> Array:
        """A row of bytes for each row. A type that needs an importance matrix gets one of ones."""
        import numpy as np

        rows, length = matrix.shape
        values = np.ascontiguousarray(matrix, np.float32)
        blocks = np.zeros((rows, length // kind.block_values * kind.block_bytes), np.uint8)
        ones = np.ones(length, np.float32)
        importance = ones.ctypes.data if self._library.ggml_quantize_requires_imatrix(kind.number) else None

        def quantize(row: int) -> None:
            source, target, count = values[row].ctypes.data, blocks[row].ctypes.data, rows - row
            self._library.ggml_quantize_chunk(
                kind.number, source, target, 0, min(count, ROWS_AT_ONCE), length, importance
            )

        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(quantize, range(0, rows, ROWS_AT_ONCE)))
        return blocks

    def dequantized(self, kind: ggml.TensorType, blocks: Array) -> Array:
        import numpy as np

        if kind == ggml.F32:
            return blocks.view(np.float32)
        values = np.empty((len(blocks), blocks.shape[1] // kind.block_bytes * kind.block_values), np.float32)
        traits = self._library.ggml_get_type_traits(kind.number).contents
        traits.to_float(blocks.ctypes.data, values.ctypes.data, values.size)
        return values

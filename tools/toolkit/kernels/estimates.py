"""Estimates the 8B Q4_K_M's speed on cards that are not at hand, as docs/reference/support.md explains."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from toolkit.kernels.compiler import SCHEDULERS, Kernel
from toolkit.kernels.loops import Loop

# The weights of the layers by type, and those of the output, which a prefill takes for one token only.
Q4_K_WEIGHTS, Q6_K_WEIGHTS, OUTPUT_WEIGHTS = 5.973e9, 1.007e9, 0.525e9
TOKEN_BYTES = Q4_K_WEIGHTS * 144 / 256 + (Q6_K_WEIGHTS + OUTPUT_WEIGHTS) * 210 / 256
STREAMED_SHARE = 0.9  # of memory's peak
OTHER_DECODE_SECONDS = 1e-3  # what an H100 takes for a token beyond streaming those bytes
GEMV_COLUMNS = 8
MINIMUM_PRODUCTS = 1 / 16  # in f16, for each weight of Q4_K
# The int8 routes' innermost loops are over groups of 32. Outside them, a warp takes about so many
# instructions for its 32 x 64 x 256 products.
OTHER_INSTRUCTIONS = 1000 / (32 * 64 * 256)

# The instances for the type group COMMON, which has Q4_K and Q6_K.
GEMV = r"gemv_kernel<3, 8\b"
F16_GEMM = r"gemm_mma_kernel<f16_products<3\b.*>, 64\b"
INT8_GEMM = r"gemm_mma_kernel<byte_products, 64\b"
NO_ESTIMATES = "No estimates: they need the products of the type group COMMON, for sm_86 or sm_120"


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    sms: int
    hertz: float
    bytes_per_second: float
    f16_peak: float  # operations a second, dense, with sums in f32
    int8_peak: float  # 0 where its table does not take that route


CARDS = (
    Card("RTX 4070", "86", 46, 2.48e9, 504e9, 58e12, 233e12),
    Card("RTX 5090", "120", 170, 2.41e9, 1792e9, 210e12, 838e12),
    Card("GB10", "120", 48, 2.42e9, 273e9, 100e12, 0),
)


def _loops(card: Card, kernels: Sequence[Kernel], pattern: str) -> list[Loop]:
    return [
        loop
        for kernel in kernels
        if kernel.architecture == card.architecture and re.match(pattern, kernel.name)
        for loop in kernel.loops
    ]


def _issue_seconds(card: Card, loops: Sequence[Loop], limbs: int = 0) -> list[float]:
    """For each loop, the card's time to issue the share of one weight and one token.

    On the int8 route that share has `limbs` products of bytes.
    """
    rate = card.sms * SCHEDULERS * card.hertz
    if not limbs:
        return [loop.instructions / (loop.f16_products + loop.int8_products) / rate for loop in loops]
    return [(loop.instructions * limbs / loop.int8_products + OTHER_INSTRUCTIONS) / rate for loop in loops]


def _span(unit_seconds: float, issue_seconds: Sequence[float], products: float) -> tuple[float, float]:
    """From the lightest loop overlapping memory or the tensor cores, to the heaviest with no overlap."""
    return max(unit_seconds, products * min(issue_seconds)), unit_seconds + products * max(issue_seconds)


def _speeds(*spans: tuple[float, float]) -> str:
    fastest, slowest = (float(f"{1 / sum(ends):.2g}") for ends in zip(*spans))
    return f"{slowest:,.0f} to {fastest:,.0f}"


def _row(card: Card, kernels: Sequence[Kernel]) -> Iterator[str]:
    gemv, f16, int8 = (_loops(card, kernels, pattern) for pattern in (GEMV, F16_GEMM, INT8_GEMM))
    q4_k = [loop for loop in int8 if loop.int8_products % 3]
    q6_k = [loop for loop in int8 if not loop.int8_products % 3]
    if not (gemv and f16 and q4_k and q6_k):
        return
    streaming = TOKEN_BYTES / (STREAMED_SHARE * card.bytes_per_second)
    all_weights = Q4_K_WEIGHTS + Q6_K_WEIGHTS + OUTPUT_WEIGHTS
    decode = _span(streaming, _issue_seconds(card, gemv), all_weights * GEMV_COLUMNS)
    in_f16 = 2 / card.f16_peak
    if card.int8_peak:
        in_int8 = 2 / card.int8_peak
        q4_k_route = (2 * in_int8, _issue_seconds(card, q4_k, 2))
        q6_k_route = (3 * in_int8, _issue_seconds(card, q6_k, 3))
    else:
        q4_k_route = q6_k_route = (in_f16, _issue_seconds(card, f16))
    prefill = [
        _span(Q4_K_WEIGHTS * (q4_k_route[0] + MINIMUM_PRODUCTS * in_f16), q4_k_route[1], Q4_K_WEIGHTS),
        _span(Q6_K_WEIGHTS * q6_k_route[0], q6_k_route[1], Q6_K_WEIGHTS),
    ]
    yield f"| {card.name} | {_speeds(decode, (OTHER_DECODE_SECONDS,) * 2)} | {_speeds(*prefill)} |"


def estimates(kernels: Sequence[Kernel]) -> list[str]:
    """A Markdown table of tokens per second, for the cards whose products are all among the kernels."""
    rows = [row for card in CARDS for row in _row(card, kernels)]
    return (
        ["| Card | Decode, estimated | Prefill 512, estimated |", "|---|---|---|", *rows]
        if rows
        else [NO_ESTIMATES]
    )

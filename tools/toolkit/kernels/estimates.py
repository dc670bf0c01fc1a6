"""Estimates the 8B Q4_K_M's speed on cards that are not at hand, as docs/reference/support.md explains."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from toolkit.kernels.compiler import SCHEDULERS, WARP, Kernel

# The weights of the layers by type, and those of the output, which a prefill takes for one token only.
Q4_K_WEIGHTS, Q6_K_WEIGHTS, OUTPUT_WEIGHTS = 5.973e9, 1.007e9, 0.525e9
TOKEN_BYTES = Q4_K_WEIGHTS * 144 / 256 + (Q6_K_WEIGHTS + OUTPUT_WEIGHTS) * 210 / 256
STREAMED_SHARE = 0.9  # of memory's peak
OTHER_DECODE_SECONDS = 1e-3  # what an H100 takes for a token beyond streaming those bytes
GEMV_COLUMNS = 8
# The int8 GEMM scales a K block's 256 products outside its innermost loop, in about 4 instructions of a lane.
SCALING_INSTRUCTIONS = 4 / (256 * WARP)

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


def _issue_seconds(card: Card, kernels: Sequence[Kernel], pattern: str, more: float) -> list[float]:
    """For each main loop of those kernels, the card's time to issue one product's share of it."""
    rate = card.sms * SCHEDULERS * card.hertz
    return [
        (loop.instructions / (loop.f16_products + loop.int8_products) + more) / rate
        for kernel in kernels
        if kernel.architecture == card.architecture and re.match(pattern, kernel.name)
        for loop in kernel.loops
    ]


def _span(unit_seconds: float, issue_seconds: Sequence[float], products: float) -> tuple[float, float]:
    """From the lightest loop overlapping memory or the tensor cores, to the heaviest with no overlap."""
    return max(unit_seconds, products * min(issue_seconds)), unit_seconds + products * max(issue_seconds)


def _speeds(*spans: tuple[float, float]) -> str:
    fastest, slowest = (float(f"{1 / sum(ends):.2g}") for ends in zip(*spans))
    return f"{slowest:,.0f} to {fastest:,.0f}"


def _row(card: Card, kernels: Sequence[Kernel]) -> Iterator[str]:
    gemv = _issue_seconds(card, kernels, GEMV, 0)
    f16 = _issue_seconds(card, kernels, F16_GEMM, 0)
    int8 = _issue_seconds(card, kernels, INT8_GEMM, SCALING_INSTRUCTIONS / 2)
    if not (gemv and f16 and int8):
        return
    streaming = TOKEN_BYTES / (STREAMED_SHARE * card.bytes_per_second)
    decode = _span(streaming, gemv, (Q4_K_WEIGHTS + Q6_K_WEIGHTS + OUTPUT_WEIGHTS) * GEMV_COLUMNS)
    f16_products = Q6_K_WEIGHTS + (0 if card.int8_peak else Q4_K_WEIGHTS)
    prefill = [_span(2 * f16_products / card.f16_peak, f16, f16_products)]
    if card.int8_peak:
        int8_products = 2 * Q4_K_WEIGHTS  # one for each byte of an activation
        prefill.append(_span(2 * int8_products / card.int8_peak, int8, int8_products))
    yield f"| {card.name} | {_speeds(decode, (OTHER_DECODE_SECONDS,) * 2)} | {_speeds(*prefill)} |"


def estimates(kernels: Sequence[Kernel]) -> list[str]:
    """A Markdown table of tokens per second, for the cards whose products are all among the kernels."""
    rows = [row for card in CARDS for row in _row(card, kernels)]
    return (
        ["| Card | Decode, estimated | Prefill 512, estimated |", "|---|---|---|", *rows]
        if rows
        else [NO_ESTIMATES]
    )

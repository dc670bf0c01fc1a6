"""The small working tokenizer of a generated model."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from toolkit.models.layout import Value

CONTROL_TOKENS = ["<unk>", "<s>", "</s>"]
QUIET_TOKENS = len(CONTROL_TOKENS) + 256


def _words() -> Iterator[str]:
    """Printable ASCII, then made-up words without end. U+2581 is SentencePiece's space."""
    yield "\u2581"
    yield from map(chr, range(ord("!"), ord("~") + 1))
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]
    yield from syllables
    for count in itertools.count(1):
        yield from ("\u2581" + "".join(word) for word in itertools.product(syllables, repeat=count))


def tokenizer(size: int) -> dict[str, Value]:
    words = list(itertools.islice(_words(), size - QUIET_TOKENS))
    normal, unknown, control, byte = 1, 2, 3, 6
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": CONTROL_TOKENS + [f"<0x{n:02X}>" for n in range(256)] + words,
        "tokenizer.ggml.scores": [float(-n) for n in range(size)],
        "tokenizer.ggml.token_type": [unknown, control, control] + [byte] * 256 + [normal] * len(words),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }

"""What the benchmark can time, and the names of its rows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.errors import ToolError
from toolkit.models.projectors import PROJECTORS, TRUE_PROJECTORS
from toolkit.models.quants import QUANTS
from toolkit.models.shapes import SHAPES

DEEP, WIDEST, PREFILL = 32768, 64, 512
SEQUENCE_PROMPT, SPECULATION_PROMPT = 256, 64
EXPERT_CACHE_MIB = 6000


@dataclass(frozen=True)
class Placement:
    """Works that agree in this share a loaded model."""

    gpu_layers: int = -1  # all
    cpu_moe: bool = False

    @property
    def in_host_memory(self) -> bool:
        return self != Placement()


@dataclass(frozen=True)
class Context:
    """Works that agree in this share a context, and its prefix."""

    name: str
    placement: Placement
    sequences: int
    depth: int
    cache: str
    expert_cache_mib: int
    speculates: bool


@dataclass(frozen=True)
class Work:
    context: Context
    kind: str  # the name without its setting, number and cache type
    width: int  # tokens of each sequence in a step
    words: str


_COUNT = "[1-9][0-9]"
_NAME = re.compile(
    rf"(?:(?P<setting>deep|depth(?P<depth>{_COUNT}{{0,5}})|ngl(?P<layers>0|{_COUNT}{{0,2}})|cpu-moe|expert-cache)-)?"
    rf"(?:(?P<plain>decode|prefill|undrafted|drafted)|(?P<counted>block|width|sequences)(?P<count>{_COUNT}{{0,3}}))"
    r"(?:-(?P<cache>q8_0))?"
)
WORK_NAMES = (
    "decode, prefill, blockN, widthN, sequencesN, undrafted or drafted, which may follow "
    "deep-, depthN-, nglN-, cpu-moe- or expert-cache-, and end in -q8_0; and an encoder's encode"
)
_WORDS = {
    "prefill": f"prefill {PREFILL}",
    "block": "block of {}",
    "width": "batch of {}",
    "sequences": "{} sequences",
    "undrafted": "greedy decoding",
    "drafted": "greedy decoding with drafts",
}


# Its text model is only loaded, so none of that lies on the card.
ENCODE = Work(Context("encoder", Placement(), 1, 0, "f16", 0, False), "encode", 1, "encode")


def work_named(name: str) -> Work | None:
    if name == ENCODE.kind:
        return ENCODE
    found = _NAME.fullmatch(name)
    if not found:
        return None
    setting, kind, count = found["setting"], found["plain"] or found["counted"], int(found["count"] or 1)
    depth = DEEP if setting == "deep" else int(found["depth"] or 0)
    sequences, speculates = count if kind == "sequences" else 1, kind.endswith("drafted")
    prompt = SEQUENCE_PROMPT if kind == "sequences" else SPECULATION_PROMPT * speculates
    purpose = f"sequences{count}" if kind == "sequences" else "speculation" * speculates
    placement = Placement(int(found["layers"] or -1), setting in ("cpu-moe", "expert-cache"))
    mib = EXPERT_CACHE_MIB if setting == "expert-cache" else 0
    title = "-".join(filter(None, (setting, purpose, found["cache"]))) or "short"
    context = Context(title, placement, sequences, depth or prompt, found["cache"] or "f16", mib, speculates)
    remarks = {
        f" at depth {depth:,}": depth,
        ", q8_0 cache": found["cache"],
        f", -ngl {placement.gpu_layers}": found["layers"],
        ", --cpu-moe": setting == "cpu-moe",
        ", expert cache": mib,
    }
    words = _WORDS.get(kind, kind).format(count) + "".join(text for text, holds in remarks.items() if holds)
    return Work(context, kind, PREFILL if kind == "prefill" else count // sequences, words)


MAIN_MODEL, EXPERT_MODEL = "8b-q4_k_m", "30b-q4_k_m"
DEFAULT_WORKS = ["decode", "block5", "prefill"]
TABLE = {  # the rows of `all`
    MAIN_MODEL: [
        *("decode", "block5", "block16", "sequences8", "sequences32", "prefill"),
        *("deep-decode", "deep-decode-q8_0", "deep-block5", "deep-block16", "deep-prefill"),
    ],
    "8b-q8_0": ["decode", "prefill"],
    "8b-f16": ["decode", "prefill"],
    "1b-q8_0": ["decode", "prefill"],
    "gemma4-12b-q4_k_m": DEFAULT_WORKS,
    "bonsai-27b-q4_k_m": DEFAULT_WORKS,
    EXPERT_MODEL: DEFAULT_WORKS,
    "gpt-oss-20b-mxfp4": DEFAULT_WORKS,
    "deepseek-16b-q4_k_m": DEFAULT_WORKS,
}
ENCODERS = {f"{name}-encoder": name for name in PROJECTORS}
TABLES = {
    "encoders": {f"{name}-encoder": [ENCODE.kind] for name in TRUE_PROJECTORS},
    "all": TABLE,
    "cpu": {f"{s}-{q}": ["decode", "prefill"] for s in ("1b", "8b") for q in ("q4_k_m", "q8_0", "q4_0")},
}
GENERATED = {f"{shape}-{quant}": (shape, quant) for shape in SHAPES for quant in QUANTS}
# Several works under one name, each with the model that it is timed on unless another is named.
SETS = {
    "widths": (MAIN_MODEL, [f"width{width}" for width in range(1, WIDEST + 1)]),
    "speculation": ("gemma4-12b-q4_k_m", ["undrafted", "drafted"]),
    "partial": (MAIN_MODEL, ["ngl24-decode", "ngl24-prefill"]),
    "cpu-moe": (EXPERT_MODEL, ["cpu-moe-decode", "cpu-moe-prefill"]),
    "expert-cache": (EXPERT_MODEL, ["expert-cache-decode"]),
}


def _works_of(name: str) -> tuple[str, list[str]]:
    """The usual model and the works of a set, which may follow a depth, or of one work."""
    depth, _, rest = name.partition("-")
    if rest in SETS:
        usual, names = SETS[rest][0], [f"{depth}-{each}" for each in SETS[rest][1]]
    else:
        usual, names = SETS.get(name, (MAIN_MODEL, [name]))
    return usual, [each for each in names if work_named(each)]


def _expand(row: str, file: str | None) -> list[str]:
    model, _, name = row.rpartition("/")
    if not file and row.removesuffix(f"/{ENCODE.kind}") in ENCODERS:
        return [f"{model or name}/{ENCODE.kind}"]
    if name == ENCODE.kind:
        raise ToolError(f"{ENCODE.kind} is the work of these generated encoders alone: {', '.join(ENCODERS)}")
    usual, names = _works_of(name)
    if names and (not model or (model in GENERATED and not file)):
        return [f"{file or model or usual}/{each}" for each in names]
    if file:
        raise ToolError(f"with --model a row is a work or a set, and {row!r} is not; --help lists them")
    if row in TABLES or row in GENERATED:
        table = TABLES.get(row, {row: TABLE.get(row, DEFAULT_WORKS)})
        return [f"{each}/{work}" for each, works in table.items() for work in works]
    raise ToolError(f"there is no row {row!r}; --help lists the models and works")


def select(rows: Sequence[str], file: str | None) -> dict[str, dict[str, Work]]:
    """The works to time, by model and by name."""
    chosen: dict[str, dict[str, Work]] = {}
    for row in rows or DEFAULT_WORKS:
        for each in _expand(row, file):
            model, name = each.split("/")
            work = work_named(name)
            assert work
            if work.context.placement.cpu_moe and not file and not SHAPES[GENERATED[model][0]].experts:
                raise ToolError(f"{model} has no experts, which {name} would keep in host memory")
            chosen.setdefault(model, {})[name] = work
    return chosen

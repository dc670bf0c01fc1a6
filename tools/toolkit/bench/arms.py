"""The backends and settings that the benchmark compares."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.bench.works import EXPERT_MODEL, MAIN_MODEL, Work
from toolkit.errors import ToolError
from toolkit.process import clean_environment
from toolkit.setup.build import PLUGIN_NAME
from toolkit.setup.host import absolute

OURS, INVARIANCE_OFF, OTHER_CARDS, BLACKWELL = "lockstep", "invariance-off", "other-cards", "blackwell"
NO_PDL = "-no-pdl"  # the fair peer of other-cards: a card before Hopper has PDL for neither backend
AGAIN = "-again"  # the peer runs twice: its ratio to itself shows how much of any other ratio is noise
BUILT_IN = {
    OURS: {},
    INVARIANCE_OFF: {"BATCH_INVARIANT": "0"},
    OTHER_CARDS: {"LOCKSTEP_TILES": "sm_89"},
    BLACKWELL: {"LOCKSTEP_TILES": "sm_120"},
}


@dataclass
class Arm:
    name: str
    kind: str  # plugin, peer or cpu
    library: Path | None = None
    knobs: Mapping[str, str] = field(default_factory=dict)
    description: dict[str, str] = field(default_factory=dict)
    free_bytes: int = 0  # of its device
    warnings: set[str] = field(default_factory=set)

    def environment(self) -> dict[str, str]:
        """Also without the variables that would turn the peer's CUDA graphs, fusions or graph reuse off."""
        kept = clean_environment().items()
        return {**{k: v for k, v in kept if not k.startswith(("GGML_CUDA_", "LLAMA_"))}, **self.knobs}


def add_arm_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peer", metavar="LIBRARY", help="stock libggml-cuda.so, or cpu")
    parser.add_argument(
        "--arms",
        metavar="A,B",
        help=f"only these, the first as 1x: stock, stock{AGAIN}, stock{NO_PDL}, {', '.join(BUILT_IN)}",
    )
    parser.add_argument(
        "--arm",
        action="append",
        default=[],
        metavar="NAME[=LIBRARY][,KNOB=VALUE...]",
        help="add an arm: another build of the plugin, or other knobs; may be repeated",
    )
    parser.add_argument("--invariance-off", action="store_true", help=f"run {INVARIANCE_OFF} in every row")
    parser.add_argument(
        "--other-cards",
        action="store_true",
        help=f"run {OTHER_CARDS}, stock{NO_PDL} and {BLACKWELL} on {MAIN_MODEL} and {EXPERT_MODEL}",
    )


@dataclass(frozen=True)
class Arms:
    known: dict[str, Arm]
    always: list[str]
    with_controls: bool
    other_cards: bool

    @classmethod
    def chosen(cls, args: argparse.Namespace) -> Arms:
        on_cpu = args.peer == "cpu"
        plugin = args.build / PLUGIN_NAME
        common = {"LOCKSTEP_DEVICE": "reference" if on_cpu else "cuda"}
        common.update({"LOCKSTEP_THREADS": str(args.threads)} if args.threads else {})
        peer = "cpu" if on_cpu else "stock"
        kind, library = ("cpu", None) if on_cpu else ("peer", absolute(args.peer or ""))
        known = {name: Arm(name, kind, library) for name in (peer, peer + AGAIN) if args.peer}
        if args.peer and not on_cpu:
            known[peer + NO_PDL] = Arm(peer + NO_PDL, kind, library, {"GGML_CUDA_PDL": "0"})
        known.update({name: Arm(name, "plugin", plugin, {**common, **own}) for name, own in BUILT_IN.items()})
        for text in args.arm:
            (name, _, path), *knobs = (part.partition("=") for part in text.split(","))
            if not name or not all(knob and value for knob, _, value in knobs):
                raise ToolError(f"--arm takes NAME[=LIBRARY][,KNOB=VALUE...], not {text!r}")
            if name in known:
                raise ToolError(f"there is already an arm called {name}")
            settings = {**common, **{knob: value for knob, _, value in knobs}}
            known[name] = Arm(name, "plugin", absolute(path) if path else plugin, settings)
        always = args.arms.split(",") if args.arms else [peer, OURS]
        always += list(known)[len(known) - len(args.arm) :] + [INVARIANCE_OFF] * args.invariance_off
        for name in always:
            if name in (peer, peer + AGAIN, peer + NO_PDL) and not args.peer:
                raise ToolError(f"the arm {name} needs --peer LIBRARY; --arms can leave it out")
            if name not in known:
                raise ToolError(f"there is no arm {name!r}; the arms are {', '.join(known)}")
        return cls(known, list(dict.fromkeys(always)), not args.arms, args.other_cards)

    def of(self, model: str, work: Work) -> list[Arm]:
        """The first is the same for every work."""
        names, context = list(self.always), work.context
        if self.with_controls and work.kind != "width" and not context.speculates:
            names.insert(1, names[0] + AGAIN)
        is_short = context.name.startswith(("short", "sequences"))
        if self.other_cards and model in (MAIN_MODEL, EXPERT_MODEL) and (is_short or context.name == "deep"):
            names += [name for name in (names[0] + NO_PDL, OTHER_CARDS) if name in self.known]
            names += [BLACKWELL] * (is_short and model == MAIN_MODEL)
        return [self.known[name] for name in dict.fromkeys(names)]

"""The main loops in a kernel's SASS, as nvdisasm prints it: the innermost loops around its MMAs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

Graph = Mapping[int, list[int]]

LABEL = re.compile(r"(\.L_\w+):")
INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@\S+ )?(\S+)([^;]*);")
MMA = re.compile(r"([HI])MMA\.(16|8)(8)(\d+)")


@dataclass(frozen=True)
class Loop:
    """Counts for one warp and one turn, with each branch's instructions counted once."""

    instructions: int
    f16_products: int
    int8_products: int


def _blocks(sass: str) -> tuple[list[list[str]], Graph]:
    """The basic blocks, and those that each can go on to."""
    blocks: list[list[str]] = [[]]
    labels, targets, ends = {}, {}, set()
    for line in sass.splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(blocks)
            blocks.append([])
        elif found := INSTRUCTION.match(line):
            guard, name, operands = found.groups()
            blocks[-1].append(name + operands)
            if name.split(".")[0] in ("BRA", "BRX", "BRXU", "EXIT", "RET"):
                targets[len(blocks) - 1] = re.findall(r"\.L_\w+", operands)
                # A branch may also have its condition as a suffix, or as its first operand.
                if not guard and not re.search(r"\.(DIV|CONV)\b|\bU?P\d", name + operands):
                    ends.add(len(blocks) - 1)
                blocks.append([])
    graph = {
        at: [labels[name] for name in targets.get(at, []) if name in labels] for at in range(len(blocks))
    }
    for at in set(range(len(blocks) - 1)) - ends:
        graph[at].append(at + 1)
    return blocks, graph


def _finishing_order(graph: Graph, starts: Iterable[int], seen: set[int]) -> Iterator[int]:
    stack = [(-1, iter(starts))]
    while stack:
        following = next((at for at in stack[-1][1] if at not in seen), None)
        if following is not None:
            seen.add(following)
            stack.append((following, iter(graph[following])))
        elif (finished := stack.pop()[0]) >= 0:
            yield finished


def _cycles(graph: Graph) -> Iterator[set[int]]:
    """The strongly connected components that are loops, by Kosaraju's algorithm."""
    backward: dict[int, list[int]] = {at: [] for at in graph}
    for at, onward in graph.items():
        for other in onward:
            backward[other].append(at)
    seen: set[int] = set()
    for at in reversed(list(_finishing_order(graph, graph, set()))):
        members = set(_finishing_order(backward, [at], seen))
        if len(members) > 1 or (members and at in graph[at]):
            yield members


def _innermost(graph: Graph, with_mma: set[int]) -> Iterator[set[int]]:
    for members in _cycles(graph):
        if members & with_mma:
            entries = {to for at in graph.keys() - members for to in graph[at]} & members or {min(members)}
            body = {at: [to for to in graph[at] if to in members and to not in entries] for at in members}
            yield from list(_innermost(body, with_mma)) or [members]


def _products(instructions: list[str], kind: str) -> int:
    shapes = [found for line in instructions if (found := MMA.match(line)) and found[1] == kind]
    return sum(int(shape[2]) * int(shape[3]) * int(shape[4]) for shape in shapes)


def main_loops(sass: str, spills: bool) -> tuple[list[Loop], int, int]:
    """The loops, the loads and stores of spilt registers in them, and those in the loops around them.

    If the kernel spills and the toolkit is too old to mark where, all use of local memory counts.
    """
    spill = re.compile("(LDL|STL)" if spills and "SpillRefill" not in sass else ".*SpillRefill")
    blocks, graph = _blocks(sass)
    with_mma = {at for at, block in enumerate(blocks) if any(MMA.match(line) for line in block)}
    inner = sorted(_innermost(graph, with_mma), key=min)
    outer = [members for members in _cycles(graph) if members & with_mma]
    within, in_all = (
        sum(bool(spill.match(line)) for members in each for at in members for line in blocks[at])
        for each in (inner, outer)
    )
    loops = []
    for members in inner:
        lines = [line for at in members for line in blocks[at]]
        loops.append(Loop(len(lines), _products(lines, "H"), _products(lines, "I")))
    return loops, within, in_all - within

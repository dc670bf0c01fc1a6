"""Compiles the kernels for one architecture at a time, and reads what became of each."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit.errors import ToolError
from toolkit.kernels.loops import Loop, main_loops
from toolkit.process import capture
from toolkit.setup.host import ROOT

# The threads that an SM holds. The build gives sm_89 the code of sm_86, and its SM holds as many.
RESIDENT_THREADS = {"75": 1024, "80": 2048, "86": 1536, "100": 2048, "120": 1536}
WARP = 32
SCHEDULERS = 4  # in an SM, each with its own quarter of the registers
SCHEDULER_REGISTERS = 16 << 10
# A descriptor takes an even pair of registers. CUDA 13.0 can give cp.async with a cache hint an odd one.
ODD_DESCRIPTOR = re.compile(r"\bLDGSTS\b.*\bdesc\[UR\d*[13579]\]")


@dataclass(frozen=True)
class Kernel:
    architecture: str
    name: str
    registers: int
    spilt_bytes: int
    threads: int  # its launch bounds, or 0
    blocks: int
    most_registers: int  # its __maxnreg__, or 0
    loops: list[Loop]
    spills_in_loops: int
    spills_around_loops: int
    odd_descriptors: int = 0

    def resident_blocks(self) -> int:
        warps = -(-self.threads // WARP)
        warp_registers = -(-self.registers // 8) * 8 * WARP
        by_registers = SCHEDULER_REGISTERS // warp_registers * SCHEDULERS
        return min(by_registers, RESIDENT_THREADS[self.architecture] // WARP) // warps

    def faults(self) -> Iterator[str]:
        """A kernel takes its bounds from its table. Its shared memory is checked in compat/tiles/."""
        share = 100 * self.spills_in_loops / max(sum(loop.instructions for loop in self.loops), 1)
        if self.spills_in_loops:
            yield f"its main loops load or store spilt registers {self.spills_in_loops} times ({share:.1f}%)"
        if self.odd_descriptors:
            yield "a copy has its descriptor in an odd register, which is an illegal instruction"
        if self.loops and not (self.threads or self.most_registers):
            yield "it has a main loop, and declares neither launch bounds nor its registers"
        if self.threads and self.resident_blocks() < self.blocks:
            yield f"an SM holds {self.resident_blocks()} of its blocks, and its table assumes {self.blocks}"


def sources(folder: Path) -> list[Path]:
    """Those that a build compiles for every card. It generates some of them in the folder."""
    options = ["-DLOCKSTEP_CUDA_ARCHITECTURES=75", "-DLOCKSTEP_COMMAND=OFF"]
    capture(["cmake", "-S", ROOT, "-B", folder, *options])
    entries = json.loads((folder / "compile_commands.json").read_text())
    found = [Path(entry["file"]) for entry in entries if entry["file"].endswith(".cu")]
    if not found:
        raise ToolError("cmake finds no working nvcc")
    return found


def _figure(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


def _short_name(symbol: str) -> str:
    name = capture(
        ["c++filt", "--no-params", symbol[symbol.find("_Z") :] if "_Z" in symbol else symbol]
    ).stdout
    return name.strip().replace("(anonymous namespace)::", "")


def compiled(source: Path, architecture: str) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        flags = [f"-arch=sm_{architecture}", "-O3"]
        nvcc = ["nvcc", *flags, "-std=c++17", "-fmad=false", "-DNDEBUG", "-Werror=all-warnings", f"-I{ROOT}"]
        capture([*nvcc, "-ptx", "-o", ptx, source])
        report = capture(["ptxas", *flags, "--fmad=false", "-v", "-o", cubin, ptx]).stderr
        entries = dict(re.findall(r"\.entry (\w+)\(([^{]*){", ptx.read_text()))
        sections = re.split(r"^\.text\.(\w+):$", capture(["nvdisasm", "-c", cubin]).stdout, flags=re.M)
    sass = dict(zip(sections[1::2], sections[2::2]))
    kernels = []
    for symbol, bounds in entries.items():
        said = report.partition(f"Function properties for {symbol}\n")[2]
        registers, spilt = _figure(r"Used (\d+) registers", said), _figure(r"(\d+) bytes spill stores", said)
        if not registers or symbol not in sass:
            raise ToolError(f"ptxas or nvdisasm says nothing of {symbol} in {source}")
        declared = [_figure(rf"\.{word} (\d+)", bounds) for word in ("maxntid", "minnctapersm", "maxnreg")]
        threads, blocks, most = declared
        loops = main_loops(sass[symbol], spilt > 0)
        name, odd = _short_name(symbol), len(ODD_DESCRIPTOR.findall(sass[symbol]))
        kernels.append(Kernel(architecture, name, registers, spilt, threads, blocks, most, *loops, odd))
    return kernels

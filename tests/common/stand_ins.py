"""Programs that a test puts in the place of real ones."""

import os
import shlex
import sys

from support import scratch

# Of two GPUs, the second holds more for each other child of the program that asks.
NVIDIA_SMI = """
import os, sys, time
mib, *flags, period = sys.argv[1:]
assert flags == ["--query-gpu=index,memory.used", "--format=csv,noheader,nounits"]
while True:
    with open("/proc/{0}/task/{0}/children".format(os.getppid())) as children:
        busy = len(children.read().split()) - 1
    print("0, 9000", f"1, {7 + busy * int(mib)}", sep=os.linesep)
    time.sleep(int(period.removeprefix("--loop-ms=")) / 1000)
"""


def stand_in_program(test, name, script):
    """A directory that holds the shell script under that name."""
    path = scratch(test) / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path.parent


def stand_in_gpu(test, mib):
    """An environment in which nvidia-smi says that each process takes so much memory."""
    command = shlex.join([sys.executable, "-c", NVIDIA_SMI, str(mib)])
    return {"PATH": f"{stand_in_program(test, 'nvidia-smi', f'exec {command} $*')}:{os.environ['PATH']}"}

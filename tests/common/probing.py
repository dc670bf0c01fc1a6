"""Runs the probe for the tests, and keeps the hashes that a GPU recorded in golden/models.json."""

from __future__ import annotations

import hashlib
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import support

from toolkit.errors import ToolError
from toolkit.files import sha256, write
from toolkit.models.shapes import file_name
from toolkit.models.vocabulary import QUIET_TOKENS
from toolkit.process import describe

GOLDEN = support.ROOT / "tests" / "golden" / "models.json"
ON_REFERENCE = {"LOCKSTEP_DEVICE": "reference"}
# Unless the GPU is asked for, a process that cannot use it takes the reference device, and would pass.
ON_GPU = {"LOCKSTEP_DEVICE": "cuda"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SETTINGS = ("cache_type_k", "cache_type_v", "flash_attn", "depth", "seed", "quick")


def usual_device() -> dict[str, str]:
    """For a test that names no device: the GPU if there is one, with no falling back."""
    return ON_GPU if support.gpu_name() else {}


def probe(model: Path, *flags: object, env: Mapping[str, object] | None = None) -> Any:
    """The quick probe's report, whether it passed or not."""
    result = support.run(
        [support.LOCKSTEP, "probe", "--quick", "--json", "--host", support.HOST, *flags, model],
        env or usual_device(),
    )
    if result.returncode not in (0, 1):
        raise ToolError(describe(result))
    report = json.loads(result.stdout)
    if report["pass"] != (result.returncode == 0):
        raise ToolError(f"the report and the status disagree. {describe(result)}")
    return report


def score(
    model: Path, lines: Sequence[Sequence[int]], *flags: object, env: Mapping[str, object] | None = None
) -> list[list[float]]:
    """For each line, the log-probabilities of all its tokens but the first."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
        file.flush()
        result = support.succeed(
            [support.LOCKSTEP, "score", "--host", support.HOST, *flags, model, file.name],
            env or usual_device(),
        )
    return [json.loads(line)["logprobs"][1:] for line in result.stdout.splitlines()]


def tokens(seed: int, count: int) -> list[int]:
    """Ordinary tokens of every generated model."""
    return [QUIET_TOKENS + byte % 250 for byte in hashlib.shake_128(bytes([seed])).digest(count)]


def scheduled_nodes(log: str) -> list[tuple[str, str, str]]:
    """Op, name and backend of each node in a verbose log under GGML_SCHED_DEBUG=2, as cut short there."""
    return re.findall(r"node # *\d+ \( *(\w+)\): *(.*?) \( *\w+\) \[ *(\w+)", log)


def faults(report: Any) -> list[str]:
    """Why a report does not show the guarantee kept."""
    # llama.cpp keeps no earlier states of a Mamba model, so it cannot take drafts back.
    expected = {"wrong-drafts": "skipped"} if "mamba" in Path(report["model"]).name else {}
    rows = [
        f"{row['name']}: {row['result']}"
        for row in report["schedules"]
        if row["result"] != expected.get(row["name"], "equal")
    ]
    strays = [f"off the device: {node}" for node in report["off_device"]]
    return rows + strays + ([] if report["pass"] else [f"first divergence: {report['divergence']}"])


@dataclass(frozen=True)
class Case:
    model: str
    quant: str
    layers: int | None = None
    vocabulary: int | None = None
    depth: int = 0

    @property
    def file(self) -> str:
        return file_name(self.model, self.quant, self.layers, self.vocabulary)

    @property
    def name(self) -> str:
        return self.file.removesuffix(".gguf")

    def observe(self, env: Mapping[str, object]) -> tuple[Any, dict[str, Any]]:
        """The probe's report, and the case's entry in the golden file but for the GPU's name."""
        if self.model == "smollm2":
            path = support.smollm2(self.quant, self.layers, self.vocabulary)
        else:
            path = support.tiny_model(self.model, self.quant, self.layers)
        report = probe(path, "--depth", self.depth, env=env)
        settings = {key: report[key] for key in SETTINGS}
        return report, {"sha256": sha256(path), "probe": settings, "hash": report["hash"]}


@dataclass(frozen=True)
class EncoderCase(Case):
    """Its file is the tiny encoder's, and its hash that of the probe's image or sound."""

    @property
    def name(self) -> str:
        return f"tiny-{self.model}-encoder"

    def observe(self, env: Mapping[str, object]) -> tuple[Any, dict[str, Any]]:
        model, encoder = support.tiny_encoder(self.model)
        report = probe(model, "--mmproj", encoder, env=env)
        settings = {key: report[key] for key in SETTINGS}
        return report, {"sha256": sha256(encoder), "probe": settings, "hash": report["media"][0]["hash"]}


# The host's weight types, the decoders but Gemma 3, each head size, and a history of several tiles of keys.
CASES = [
    Case("smollm2", "q4_k_m", layers=4, vocabulary=2048),
    Case("smollm2", "q8_0", layers=4, vocabulary=2048),
    Case("tiny-8b", "q4_k_m"),
    Case("tiny-1b", "f32"),
    Case("tiny-1b", "q4_0", depth=300),
    Case("tiny-qwen2", "f16"),
    Case("tiny-qwen2", "q5_k_m"),
    Case("tiny-qwen3", "bf16"),
    Case("tiny-qwen3", "q5_0"),
    Case("tiny-1b", "mixed", layers=3),
    Case("tiny-30b", "q4_k_m", layers=1),
    Case("tiny-1b", "tq1_0", layers=1),
    Case("tiny-qwen35", "f16"),
    Case("tiny-gemma4", "q8_0"),
    Case("tiny-e4b", "q8_0"),
    Case("tiny-mamba2", "q8_0"),
    Case("tiny-gpt-oss", "mxfp4"),
    Case("tiny-deepseek", "q8_0"),
    *(EncoderCase(encoder, "f16") for encoder in support.ENCODED_FOR),
]


def read_golden(path: Path = GOLDEN) -> Any:
    try:
        return json.loads(path.read_text()) if path.exists() else {"numerics_version": None, "models": {}}
    except ValueError as error:
        raise ToolError(f"{path} is not JSON: {error}") from error


def mismatch(golden: Any, name: str, version: int, entry: Mapping[str, Any]) -> str | None:
    """How an observed entry departs from the recorded one, the most basic cause first."""
    again = "Record it on a GPU with tests/record-golden."
    recorded = golden["models"].get(name)
    if recorded is None:
        return f"no hash is recorded for {name}. {again}"
    if golden["numerics_version"] != version:
        return f"the hash is of numerics version {golden['numerics_version']}, not {version}. {again}"
    if recorded["sha256"] != entry["sha256"]:
        return (
            f"{name}.gguf is not the recorded file. Delete it if it is stale or from another llama-quantize."
        )
    if recorded["probe"] != entry["probe"]:
        return f"the probe's settings were {recorded['probe']} and are now {entry['probe']}. {again}"
    if recorded["hash"] != entry["hash"]:
        return f"the logits hash is {entry['hash']}, and {recorded['gpu']} gave {recorded['hash']}"
    return None


def record(path: Path, name: str, report: Any, entry: Mapping[str, Any]) -> None:
    """Merges one entry into the file. Entries of another numerics version go."""
    golden = read_golden(path)
    version = report["numerics_version"]
    models = golden["models"] if golden["numerics_version"] == version else {}
    models[name] = {"gpu": report["description"], **entry}
    content = {"numerics_version": version, "models": dict(sorted(models.items()))}
    write(path, json.dumps(content, indent=2) + "\n")

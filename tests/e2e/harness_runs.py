"""Runs three tiny tasks in lm-evaluation-harness, and prints each run's responses by task and question.

harness_runs.py FOLDER RUNS, where RUNS is a JSON list of [order, words of the harness's command line].
One process makes all the runs, because the harness takes long to import.
"""

import contextlib
import json
import random
import sys
from pathlib import Path

from lockstep_llama import harness

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Spain": "Madrid"}
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "sentence"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 4, "do_sample": False},
    },
}


def write_tasks(folder, order):
    cities = list(CAPITALS.values())
    rows = [
        {
            "question": f"The capital of {country} is",
            "sentence": f"The capital of {country} is {city}.",
            "answer": f" {city}",
            "choices": [cities[(i + 1) % 5], city, f"not {city}"],
            "label": 1,
        }
        for i, (country, city) in enumerate(CAPITALS.items())
    ]
    if order == "shuffled":
        random.Random(1).shuffle(rows)
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(
            json.dumps({"task": name, "doc_to_text": "question", **source, **task})
        )


def responses(folder, order, words):
    folder.mkdir()
    write_tasks(folder, order)
    tasks = [str(folder / f"{name}.yaml") for name in TASKS]
    sys.argv = ["lockstep-eval", *words, "--log_samples", "--output_path", str(folder), "--tasks", *tasks]
    with contextlib.redirect_stdout(sys.stderr):
        harness.main()
    return {
        name: {
            sample["doc"]["question"]: sample["filtered_resps"]
            for file in folder.glob(f"*/samples_{name}_*.jsonl")
            for sample in map(json.loads, file.read_text().splitlines())
        }
        for name in TASKS
    }


if __name__ == "__main__":
    root, runs = Path(sys.argv[1]), enumerate(json.loads(sys.argv[2]))
    print(json.dumps([responses(root / str(number), *run) for number, run in runs]))

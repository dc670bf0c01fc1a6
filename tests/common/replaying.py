"""Plays a sequence to a llama-server under `lockstep run`, and holds each answer to the cold one.

The cold answer comes from a second server, which has one slot and keeps nothing between requests.
"""

from __future__ import annotations

import http.client
import itertools
import json
import unittest
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from support import scratch, tiny_adapter, tiny_model

from sequences import Action, Clients, Step, describe
from serving import Server, by_index, events, messages
from toolkit.errors import ToolError
from toolkit.server import NO_BYTES

COLD = ("-np", 1, "--cache-ram", 0, "--ctx-checkpoints", 0, "--no-cache-prompt")
HOW_SERVED = ("stream", "id_slot", "n_cmpl", "cache_prompt")  # fields that must not change an answer
ASKED = {"n_probs": 3, "logit_bias": NO_BYTES}


@dataclass(frozen=True)
class Setup:
    shape: str
    features: Sequence[str] = ()  # of slots, lora and drafts
    pooling: str | None = None  # which turns embeddings on
    flags: Sequence[object] = ()  # for the server under test alone
    fields: dict = field(default_factory=dict)  # likewise for its requests

    @property
    def model(self) -> Path:
        return tiny_model(self.shape, "q8_0")

    def shared_flags(self) -> list[object]:
        flags = ["--lora", tiny_adapter(self.shape)] if "lora" in self.features else []
        return flags + (["--embeddings", "--pooling", self.pooling] if self.pooling else [])


def without(action: Action, *names: str) -> Action:
    return replace(action, fields={name: value for name, value in action.fields.items() if name not in names})


def streamed(parts: Iterable[dict]) -> Iterator[dict]:
    """An entry for each token. One that was drafted comes with no probabilities."""
    for part in parts:
        if "prompt_progress" not in part:
            yield from part.get("completion_probabilities") or ({"id": token} for token in part["tokens"])


class Client:
    """Does actions. An answer is a list with an entry for each token, or for each vector of an embedding."""

    def __init__(self, server: Server, fields: dict) -> None:
        self.server, self.fields = server, {**ASKED, **fields}
        self.reused = 0  # tokens that the server took from a cache

    def parts(self, path: str, body: dict) -> list:
        with self.server.send(path, {**self.fields, **body}) as response:
            parts = list(events(response)) if body.get("stream") else json.load(response)
        for part in parts if isinstance(parts, list) else [parts]:
            if "error" in part:
                raise ToolError(f"{path}: {part['error']}")
            self.reused += part.get("timings", {}).get("cache_n", 0)
        return parts

    def complete(self, action: Action) -> list:
        parts = self.parts("/completion", {"prompt": action.inputs, **action.fields})
        if action.fields.get("stream"):
            return [list(streamed(parts))]
        return [part["completion_probabilities"] for part in by_index(parts)]

    def cancel(self, action: Action) -> list:
        # A report of progress makes the server begin its answer before it has computed the prompt.
        body = {
            **self.fields,
            "prompt": action.inputs,
            **action.fields,
            "n_predict": 60,
            "return_progress": True,
        }
        with self.server.send("/completion", body) as response:
            return [list(itertools.islice(streamed(events(response)), action.fields["n_predict"]))]

    def chat(self, action: Action) -> list:
        parts = self.parts("/v1/chat/completions", {"messages": messages(action.inputs), **action.fields})
        choices = [part["choices"][0] for part in (parts if action.fields.get("stream") else [parts])]
        return [[entry for choice in choices for entry in choice.get("logprobs", {}).get("content", [])]]

    def embed(self, action: Action) -> list:
        parts = self.parts("/embedding", {"content": action.inputs, "embd_normalize": -1, **action.fields})
        return [part["embedding"] for part in by_index(parts)]

    def do(self, action: Action) -> list:
        if action.inputs:
            return getattr(self, action.kind)(action)
        if action.kind == "adapter":
            self.server.ask("/lora-adapters", [action.fields])
        else:
            self.server.ask(f"/slots/{action.fields['id_slot']}?action={action.kind}", action.fields)
        return []


class Trial:
    """It and its servers end with `test`."""

    def __init__(self, test: unittest.TestCase, setup: Setup) -> None:
        self.test, self.setup = test, setup
        self.oracle = Client(Server(test, setup.model, *setup.shared_flags(), *COLD, "-c", 4096), {})
        self.known: dict[str, list] = {}
        self.compared = self.reused = 0

    def cold(self, action: Action, scale: float = 1) -> list:
        """Each of the action's answers, asked for alone. `scale` is the adapter's for the whole server."""
        if action.kind == "cancel":
            return self.cold(replace(action, kind="complete"), scale) if action.fields["n_predict"] else [[]]
        fields = without(action, *HOW_SERVED).fields
        if "lora" in self.setup.features:
            self.oracle.do(Action("adapter", (), fields.pop("lora", [{"id": 0, "scale": scale}])[0]))
        answers = []
        for inputs in [action.inputs] if action.kind == "chat" else [(text,) for text in action.inputs]:
            alone = Action(action.kind, inputs, fields)
            key = repr((alone, action.fields.get("lora", scale)))
            if key not in self.known:
                self.known[key] = self.oracle.do(alone)
            answers += self.known[key] * action.fields.get("n_cmpl", 1)
        return answers

    def answer(self, action: Action) -> Sequence:
        entries = self.cold(action)[0]
        return (
            "".join(entry["token"] for entry in entries)
            if action.kind == "chat"
            else [entry["id"] for entry in entries]
        )

    def sequence(self, seed: int, length: int) -> list[Step]:
        features = [*self.setup.features, *(["embeddings"] if self.setup.pooling else [])]
        clients = Clients(seed, features, self.answer)
        return [clients.step() for _ in range(length)]

    def difference(self, action: Action, answers: list, scale: float) -> str | None:
        cold = self.cold(action, scale)
        if "drafts" in self.setup.features and action.kind != "embed":  # probabilities are then placeholders
            answers, cold = (
                [[entry["id"] for entry in answer] for answer in side] for side in (answers, cold)
            )
        for index, pair in enumerate(itertools.zip_longest(answers, cold, fillvalue=[])):
            self.compared += len(pair[1])
            for place, (got, wanted) in enumerate(itertools.zip_longest(*pair)):
                if got != wanted:
                    where = f"{action.kind} {action.fields}, answer {index}, entry {place}"
                    return f"{where}:\n  got  {got!s:.150}\n  cold {wanted!s:.150}"
        return None

    def fitted(self, action: Action, slots: int) -> Action:
        if action.fields.get("n_cmpl", 1) > slots:  # the server would refuse it
            return without(action, "n_cmpl")
        if (
            action.kind == "chat" and "drafts" in self.setup.features
        ):  # a stream would lack the drafted tokens' ids
            return without(action, "stream")
        return action

    def play(self, steps: Sequence[Step]) -> tuple[int, str] | None:
        """On a new server. The number of the first step that goes wrong, and how."""
        setup, scale = self.setup, 1
        flags = ["--slot-save-path", scratch(self.test)] if "slots" in setup.features else []
        server = Server(self.test, setup.model, *setup.shared_flags(), *flags, *setup.flags, usual=())
        client = Client(server, setup.fields)
        slots = server.ask("/props")["total_slots"]
        steps = [[self.fitted(action, slots) for action in step] for step in steps]
        try:
            for number, step in enumerate(steps, 1):
                try:
                    with ThreadPoolExecutor(len(step)) as pool:
                        results = list(pool.map(client.do, step))
                    server.ask("/health")
                except (ToolError, OSError, http.client.HTTPException) as error:
                    return number, f"no answer: {error}"
                for action, answers in zip(step, results):
                    if action.kind == "adapter":
                        scale = action.fields["scale"]
                    elif action.inputs and (difference := self.difference(action, answers, scale)):
                        return number, difference
        finally:
            self.reused += client.reused
            server.stop()
        return None

    def reduce(self, steps: list[Step], fault: str) -> tuple[list[Step], str]:
        """Drops runs of steps, then single actions, for as long as the last step still goes wrong."""

        def attempt(shorter: list[Step]) -> None:
            nonlocal steps, fault
            failure = self.play(shorter) if restores_are_saved(shorter) else None
            if failure:
                steps, fault = shorter[: failure[0]], failure[1]

        for size in (32, 8, 3, 1):
            for start in reversed(range(0, len(steps) - 1, size)):
                if start < len(steps) - 1:
                    attempt(steps[:start] + steps[min(start + size, len(steps) - 1) :])
        for action in [action for step in steps if len(step) > 1 for action in step]:
            attempt([rest for step in steps if (rest := [other for other in step if other is not action])])
        return steps, fault

    def failure(self, seed: int, length: int, reduce: bool = False) -> str | None:
        steps = self.sequence(seed, length)
        failure = self.play(steps)
        if not failure:
            return None
        steps, fault = steps[: failure[0]], failure[1]
        if reduce:
            steps, fault = self.reduce(steps, fault)
        story = describe(steps, self.answer)
        return f"seed {seed} of {self.setup} fails at the last of these steps:\n{story}\n{fault}"


def restores_are_saved(steps: Sequence[Step]) -> bool:
    first = {action.fields.get("filename"): action.kind for step in reversed(steps) for action in step}
    return "restore" not in first.values()

"""One loaded model that scores, generates, records and verifies. The native command computes all of it."""

from __future__ import annotations

import functools
import json
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Union

from lockstep_llama import installation
from lockstep_llama.errors import LockstepError
from lockstep_llama.results import Receipt, Rollout, Score, Verdict
from lockstep_llama.worker import Answer, Worker

if TYPE_CHECKING:
    from lockstep_llama.chat import Template

Messages = Sequence[Mapping[str, Any]]
Prompt = Union[str, Sequence[int], Messages]
"""A text, token ids, or the messages of a chat."""
File = Union[str, "os.PathLike[str]"]
Item = TypeVar("Item")

_DRAFT_LENGTH = 4
_TOKENS_IN_A_REQUEST = 1 << 20  # well within the worker's longest line


def _float32(values: Iterable[float]) -> list[float]:
    """Nine digits name a float32, but read as a double they are a slightly different number."""
    return array("f", values).tolist()


def _listed(name: str, values: Iterable[Item], count: int | None = None) -> list[Item]:
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise LockstepError(f"{name} must be a list, not {type(values).__name__}")
    items = list(values)
    if count is not None and len(items) != count:
        raise LockstepError(f"{name} must have one item for each of the {count} inputs, not {len(items)}")
    return items


def _absolute(path: File | None) -> str | None:
    """The worker keeps the directory in which it started."""
    if path is not None and not isinstance(path, (str, os.PathLike)):
        raise LockstepError(f"a path must be a str or a Path, not {type(path).__name__}")
    return None if path is None else str(Path(path).absolute())


def _checked(answer: Answer, place: str = "") -> Answer:
    if "error" in answer:
        raise LockstepError(f"{place}: {answer['error']}" if place else answer["error"])
    return answer


def _score_of(answer: Answer) -> Score:
    part = answer["choices"][0] if "choices" in answer else answer
    first = 0 if "choices" in answer else 1
    entropy, top = part.get("entropy"), part.get("top_logprobs")
    if top is not None:
        top = [[(token, *_float32([value])) for token, value in ranks] for ranks in top[first:]]
    return Score(
        start=part.get("start", min(len(part["tokens"]), 1)),
        tokens=part["tokens"][first:],
        logprobs=_float32(part["logprobs"][first:]),
        sum=float(part["sum"]),
        greedy=part["greedy"],
        entropy=None if entropy is None else _float32(entropy[first:]),
        top_logprobs=top,
    )


def _groups(rollouts: Sequence[Mapping[str, Any]]) -> Iterator[list[int]]:
    """The rollouts of each request, by index. Equal prompts become neighbours, to be computed once."""
    by_prompt: dict[str, list[int]] = {}
    for index, rollout in enumerate(rollouts):
        by_prompt.setdefault(repr(rollout["prompt"]), []).append(index)
    group: list[int] = []
    size = 0
    for index in (index for indices in by_prompt.values() for index in indices):
        if size > _TOKENS_IN_A_REQUEST:
            yield group
            group, size = [], 0
        group.append(index)
        size += len(rollouts[index]["prompt"]) + len(rollouts[index]["draft"]) + 100  # for its settings
        size += len(repr(rollouts[index]["stop"])) + len(rollouts[index]["stop_tokens"])
    if group:
        yield group


class Model:
    """A GGUF model in a child process, until close() or the end of a `with` block.

    Bad input raises LockstepError and leaves the model usable. An interrupted call closes it.
    `parallel` is the most rollouts in progress at a time. The other settings are flags of `lockstep score`.
    """

    def __init__(
        self,
        path: File,
        *,
        context: int | None = None,
        batch: int | None = None,
        parallel: int | None = None,
        device: str | None = None,
        cache_type_k: str | None = None,
        cache_type_v: str | None = None,
        flash_attn: bool = True,
        gpu_layers: int | None = None,
        cpu_moe: bool = False,
        plugin: File | None = None,
        host: File | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        try:
            plugin = installation.plugin(plugin)
            command = installation.command(plugin)
        except FileNotFoundError as error:
            raise LockstepError(str(error)) from None
        flags = {
            "context": context,
            "batch": batch,
            "parallel": parallel,
            "device": device,
            "cache-type-k": cache_type_k,
            "cache-type-v": cache_type_v,
            "flash-attn": "on" if flash_attn else "off",
            "gpu-layers": gpu_layers,
            "plugin": plugin,
            "host": host or installation.host(),
        }
        words = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        self._worker = Worker([str(command), "worker", *words, *["--cpu-moe"] * cpu_moe, str(self.path)])
        facts = self._worker.greeting
        self.context: int = facts["context"]
        self.trained_context: int = facts["trained_context"]
        self.long_rope_context: int = facts["long_rope_context"]
        """The shortest context that takes LongRoPE's long factors, or 0."""
        self.vocabulary: int = facts["vocabulary"]
        self.bos: int | None = facts["bos"]
        self.eos: int | None = facts["eos"]
        self.device: str = facts["device"]

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker.close()

    @functools.cached_property
    def template(self) -> Template:
        """The model's chat template."""
        from lockstep_llama import chat  # here, because jinja2 is slow to import

        try:
            return chat.Template.of_model(self.path)
        except chat.ChatError as error:
            raise LockstepError(str(error)) from None

    def _rendered(self, prompt: Any, place: str) -> str | list[int]:
        if isinstance(prompt, str):
            return prompt
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
            raise LockstepError(f"{place} must be a text, token ids or messages, not {type(prompt).__name__}")
        if not prompt or not isinstance(prompt[0], Mapping):
            return [item.tolist() if hasattr(item, "tolist") else item for item in prompt]
        try:
            return self.template.render(prompt)
        except ValueError as error:
            raise LockstepError(f"{place}: {error}") from None

    def tokenize(self, prompts: Iterable[Prompt], *, add_special: bool = True) -> list[list[int]]:
        """The tokens that llama-server gives each prompt. `add_special` adds BOS, if the model wants it."""
        items = [self._rendered(item, f"prompts[{i}]") for i, item in enumerate(_listed("prompts", prompts))]
        texts = [item for item in items if isinstance(item, str)]
        answers = iter(
            self._worker.ask([{"op": "tokenize", "text": text, "add_special": add_special} for text in texts])
        )
        return [
            _checked(next(answers), f"prompts[{i}]")["tokens"] if isinstance(item, str) else item
            for i, item in enumerate(items)
        ]

    def score(
        self,
        texts: Iterable[Prompt],
        contexts: Iterable[Prompt] | None = None,
        *,
        temperature: float = 1.0,
        adapter: File | None = None,
        scale: float = 1.0,
        top_logprobs: int = 0,
        entropy: bool = False,
    ) -> list[Score]:
        """Scores each text after its context, or without contexts from its second token on.

        What neighbours have in common at their start is computed once.
        """
        items = [self._rendered(item, f"texts[{i}]") for i, item in enumerate(_listed("texts", texts))]
        lines: list[dict[str, object]] = [{"text": item} for item in items]
        if contexts is not None:
            lines = [
                {"context": self._rendered(context, f"contexts[{i}]"), "choices": [items[i]]}
                for i, context in enumerate(_listed("contexts", contexts, len(items)))
            ]
        settings = {
            "temperature": temperature,
            "adapter": _absolute(adapter),
            "scale": None if adapter is None else scale,
            "top_logprobs": top_logprobs or None,
            "entropy": entropy,
        }
        answers = self._worker.ask([{**line, **settings} for line in lines])
        return [_score_of(_checked(answer, f"texts[{i}]")) for i, answer in enumerate(answers)]

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int | Iterable[int] = 128,
        temperature: float = 0.0,
        seeds: Iterable[int] | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        stop: str | Iterable[str] = (),
        stop_tokens: Iterable[int] = (),
        ignore_eos: bool = False,
        drafts: Iterable[Sequence[int] | None] | None = None,
        draft_length: int | None = None,
        adapter: File | None = None,
        scale: float = 1.0,
    ) -> list[Rollout]:
        """Continues each prompt. A temperature above 0 needs a seed for each.

        A step checks up to `draft_length` guesses, which never change a token. They come from the prompt's
        item of `drafts`, such as an earlier rollout's tokens, and from n-grams of the text so far.
        The default length is 4 with `drafts` and 0 without.
        """
        tokens = self.tokenize(prompts)
        count = len(tokens)
        if seeds is None and temperature:
            raise LockstepError("sampling needs a seed for each prompt, as in seeds=range(len(prompts))")
        if draft_length is None:
            draft_length = 0 if drafts is None else _DRAFT_LENGTH
        settings = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "stop": [stop] if isinstance(stop, str) else _listed("stop", stop),
            "stop_tokens": _listed("stop_tokens", stop_tokens),
            "ignore_eos": ignore_eos,
            "draft_length": draft_length,
        }
        limits = _listed(
            "max_tokens", max_tokens if isinstance(max_tokens, Iterable) else [max_tokens] * count, count
        )
        seeds = [0] * count if seeds is None else _listed("seeds", seeds, count)
        guesses = [
            [] if draft is None else _listed(f"drafts[{i}]", draft)
            for i, draft in enumerate([None] * count if drafts is None else _listed("drafts", drafts, count))
        ]
        rollouts = [
            {"prompt": prompt, "max_tokens": limit, "seed": seed, "draft": draft, **settings}
            for prompt, limit, seed, draft in zip(tokens, limits, seeds, guesses)
        ]
        results: dict[int, Rollout] = {}
        for group in _groups(rollouts):
            request = {"op": "generate", "adapter": _absolute(adapter), "scale": scale}
            (answer,) = self._worker.ask([{**request, "rollouts": [rollouts[i] for i in group]}])
            _checked(answer, "" if answer.get("rollout") is None else f"prompts[{group[answer['rollout']]}]")
            for index, result in zip(group, answer["rollouts"]):
                results[index] = Rollout(
                    tokens[index], **{**result, "logprobs": _float32(result["logprobs"])}
                )
        return [results[index] for index in range(count)]

    def record(
        self,
        prompt: Prompt,
        receipt: File,
        *,
        max_tokens: int = 128,
        temperature: float = 0.0,
        seed: int = 1,
        top_k: int = 0,
        top_p: float = 1.0,
        adapter: File | None = None,
        force: bool = False,
    ) -> Receipt:
        """Generates as `generate` does, and writes the receipt. `force` replaces an older receipt."""
        (tokens,) = self.tokenize([prompt])
        request = {
            "op": "record",
            "prompt": tokens,
            "receipt": _absolute(receipt),
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": seed,
            "top_k": top_k,
            "top_p": top_p,
            "adapter": _absolute(adapter),
            "force": force,
        }
        answer = _checked(self._worker.ask([request])[0])
        text = answer["output"].removesuffix("\n")
        return Receipt(Path(receipt).absolute(), tokens, answer["tokens"], text, answer["digest"])

    def verify(
        self,
        claim: Receipt | File | Mapping[str, Any],
        *,
        adapter: File | None = None,
        family: str | None = None,
    ) -> Verdict:
        """Replays a receipt or a response of llama-server, given as a file or as parsed JSON.

        `family` is for a response from a server of numerics 1. Raises LockstepError if it cannot be checked.
        """
        if isinstance(claim, Mapping):
            with tempfile.NamedTemporaryFile("w", prefix="lockstep-", suffix=".json") as file:
                try:
                    json.dump(dict(claim), file)
                except (TypeError, ValueError) as error:
                    raise LockstepError(f"bad input: {error}") from None
                file.flush()
                return self.verify(file.name, adapter=adapter, family=family)
        path = claim.path if isinstance(claim, Receipt) else claim
        request = {
            "op": "verify",
            "receipt": _absolute(path),
            "adapter": _absolute(adapter),
            "family": family,
        }
        (answer,) = self._worker.ask([request])
        return Verdict(_checked(answer)["passed"], answer["output"])

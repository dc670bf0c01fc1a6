"""The model `lockstep` of lm-evaluation-harness. Importing this module registers it.

`lockstep-eval`, or `python -m lockstep_llama.harness`, is the harness's own command with that import made.
"""

from __future__ import annotations

import collections
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from lockstep_llama.errors import LockstepError
from lockstep_llama.model import Model

try:
    import lm_eval.models  # noqa: F401, because the harness lists its own models only while it knows no other
    from lm_eval import utils
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Evals need the harness: pip install 'lm_eval>=0.4.13'") from None

_LOG = logging.getLogger("lm_eval.models.lockstep")
_AUTO_BATCH_SIZE = 256
_DEFAULT_MAX_TOKENS = 256
# Options of generation that Lockstep does not have, with the values at which they do nothing.
_NEUTRAL = {
    "num_beams": 1,
    "repetition_penalty": 1,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


@register_model("lockstep")
class LockstepLM(TemplateLM):
    """`batch_size` is the number of requests that are computed together. Other settings go to Model.

    The harness passes its --device, a name of PyTorch's, so Lockstep's devices are named by `devices`.
    """

    def __init__(
        self,
        model: str | None = None,
        pretrained: str | None = None,
        adapter: str | None = None,
        scale: float = 1.0,
        seed: int = 1234,
        max_length: int | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        devices: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        path = model or pretrained
        if not path:
            raise LockstepError("name the model, as in --model_args model=MODEL.gguf")
        is_auto = str(batch_size).startswith("auto")
        self.batch_size = (max_batch_size or _AUTO_BATCH_SIZE) if is_auto else int(batch_size)
        if self.batch_size < 1:
            raise LockstepError(f"batch_size must be auto, or 1 or more, not {batch_size}")
        self._model_settings = {"device": devices, **settings}
        if max_length is not None:
            self._model_settings.setdefault("context", max_length + 1)
        self.model = Model(path, **self._model_settings)
        self.max_length = max_length or self.model.trained_context
        """The most tokens that precede a scored one."""
        self.seed = seed
        self._adapter: dict[str, Any] = {"adapter": adapter, "scale": scale}

    def _make_room(self, lengths: Sequence[int], most: int) -> None:
        """A cache for the trained context may not fit the device, so it grows only as the requests need."""
        if too_long := sum(length > most for length in lengths):
            _LOG.warning("%d requests exceed max_length=%d, and lose their start", too_long, self.max_length)
        needed = min(max(lengths, default=0), most)
        if needed > self.model.context:
            self.model.close()
            context = max(needed, self.model.long_rope_context)
            self.model = Model(self.model.path, **{**self._model_settings, "context": context})

    @property
    def eot_token_id(self) -> int | None:
        return self.model.eos

    @property
    def prefix_token_id(self) -> int:
        token = self.model.eos if self.model.bos is None else self.model.bos
        if token is None:
            raise LockstepError("the model has no BOS or EOS token to stand for an empty context")
        return token

    @property
    def tokenizer_name(self) -> str:
        return str(self.model.path).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.model.template.source if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The harness turns the flag off for a last message that the assistant continues, as render does."""
        return self.model.template.render(chat_history)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.model.tokenize([string], add_special=add_special_tokens is not False)[0]

    def _batches(self, order: list[int], title: str, disable_tqdm: bool) -> Iterator[list[int]]:
        with tqdm(total=len(order), desc=title, disable=disable_tqdm) as bar:
            for first in range(0, len(order), self.batch_size):
                batch = order[first : first + self.batch_size]
                yield batch
                bar.update(len(batch))

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        """A context that is too long loses its start, as with the harness's other models."""
        most = self.max_length + 1
        self._make_room([max(len(context), 1) + len(text) for _, context, text in requests], most)
        texts = [text for _, _, text in requests]
        contexts = [
            (context or [self.prefix_token_id])[-max(most - len(text), 1) :] for _, context, text in requests
        ]
        results = [(0.0, True)] * len(requests)
        order = sorted((i for i, text in enumerate(texts) if text), key=lambda i: (contexts[i], texts[i]))
        for batch in self._batches(order, "Scoring", disable_tqdm):
            scores = self.model.score(
                [texts[i] for i in batch], [contexts[i] for i in batch], **self._adapter
            )
            for i, score in zip(batch, scores):
                results[i] = (score.sum, score.greedy)
                if requests[i][0] is not None:
                    self.cache_hook.add_partial("loglikelihood", requests[i][0], results[i])
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, utils.make_disjoint_window(window))
            for index, tokens in enumerate(self.model.tokenize([request.args[0] for request in requests]))
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
        ]
        scores = self._loglikelihood_tokens(
            [(None, context, text) for _, (context, text) in windows], disable_tqdm
        )
        sums = [0.0] * len(requests)
        for (index, _), (value, _) in zip(windows, scores):
            sums[index] += value
        for request, total in zip(requests, sums):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return sums

    def _settings(self, asked: dict[str, Any]) -> dict[str, Any]:
        options = dict(normalize_gen_kwargs(asked, _DEFAULT_MAX_TOKENS))
        is_sampled = options.pop("do_sample")
        settings = {
            "stop": [text for text in options.pop("until") if text],
            "max_tokens": options.pop("max_gen_toks"),
            "temperature": options.pop("temperature", 1.0 if is_sampled else 0.0),
            "top_k": max(options.pop("top_k", 0) or 0, 0),
            "top_p": options.pop("top_p", None) or 1.0,
            "draft_length": options.pop("draft_length", 0),
        }
        if unknown := [name for name, value in options.items() if value not in (None, _NEUTRAL.get(name))]:
            raise LockstepError(f"Lockstep cannot generate with {', '.join(unknown)}")
        return settings

    def _seeds(self, requests: Sequence[Any]) -> list[int]:
        """A seed depends on the question and on which repeat of it this is, and not on the batch."""
        repeats: collections.Counter[str] = collections.Counter()
        seeds = []
        for request in requests:
            key = json.dumps([self.seed, request.args[0]])
            seeds.append(zlib.crc32(f"{key}{repeats[key]}".encode()))
            repeats[key] += 1
        return seeds

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        prompts = self.model.tokenize([request.args[0] for request in requests])
        seeds = self._seeds(requests)
        alike = collections.defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(self._settings(request.args[1]))].append(index)
        texts = [""] * len(requests)
        for key, order in alike.items():
            settings = json.loads(key)
            self._make_room(
                [max(len(prompts[i]), 1) + settings["max_tokens"] for i in order], self.max_length
            )
            room = self.max_length - settings["max_tokens"]
            if room < 1:
                raise LockstepError(
                    f"max_gen_toks leaves no room for a prompt in max_length={self.max_length}"
                )
            for batch in self._batches(order, "Generating", disable_tqdm):
                rollouts = self.model.generate(
                    [(prompts[i] or [self.prefix_token_id])[-room:] for i in batch],
                    seeds=[seeds[i] for i in batch],
                    **settings,
                    **self._adapter,
                )
                for i, rollout in zip(batch, rollouts):
                    texts[i] = rollout.text
                    self.cache_hook.add_partial("generate_until", requests[i].args, rollout.text)
        return texts


def main() -> None:
    try:
        cli_evaluate()
    except LockstepError as error:
        raise SystemExit(f"lockstep: error: {error}") from None


if __name__ == "__main__":
    main()

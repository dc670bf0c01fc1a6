"""Seeded sequences of what clients do to a llama-server."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from toolkit.models.vocabulary import QUIET_TOKENS

BOS = 1
SLOTS = 4  # the server's default
FILES = ("a", "b")
SCALES = (0, 0.5, 1)
# Around the tiny models' sliding windows, and the 64 tokens that the server leaves between checkpoints.
SHORT = (1, 2, 5, 17, 32, 33, 40, 64, 65, 70, 130, 150)
# Around a micro-batch, and the checkpoint that the server takes 516 tokens before a prompt's end.
LONG = (512, 513, 517, 530, 600)
# Long prompts are dear, so they are paid from a credit in tokens, which grows with each step.
CREDIT, INCOME = 1000, 25
SAMPLINGS = (
    {"temperature": 0},
    {"temperature": 0, "repeat_penalty": 1.3},
    {"temperature": 0, "presence_penalty": 1.5, "frequency_penalty": 0.5},
    {"temperature": 0, "dry_multiplier": 2, "dry_allowed_length": 1},
    {"temperature": 1.0},
    {"temperature": 1.5, "repeat_penalty": 1.3, "top_k": 0},
    {"temperature": 1.0, "mirostat": 2},
)


@dataclass(frozen=True)
class Action:
    kind: str  # complete, cancel, chat, embed, save, restore, erase or adapter
    inputs: tuple = ()  # prompts as tuples of tokens, or the turns of a chat
    fields: dict = field(default_factory=dict)  # of the request


Step = Sequence[Action]  # which different clients do at the same time


class Clients:
    """`answer` gives the cold tokens of a completion, or the text of a chat, for a client to go on from."""

    def __init__(self, seed: int, features: Sequence[str], answer: Callable[[Action], Sequence]) -> None:
        self.draw, self.features, self.answer = random.Random(seed), features, answer
        self.completions: list[Action] = []
        self.chats: list[Action] = []
        self.texts: list[tuple] = []
        self.saved: list[str] = []
        self.credit = CREDIT

    def chance(self, probability: float) -> bool:
        return self.draw.random() < probability

    def recent(self, earlier: Sequence):
        return self.draw.choice(earlier[-self.draw.choice((1, 3, 12)) :])

    def tokens(self, count: int) -> tuple:
        return tuple(QUIET_TOKENS + self.draw.randrange(250) for _ in range(count))

    def new_prompt(self) -> tuple:
        length = self.draw.choice(LONG if self.credit >= CREDIT and self.chance(0.5) else SHORT)
        return (BOS, *self.tokens(length - 1)) if self.chance(0.7) else self.tokens(length)

    def related(self, prompt: tuple) -> tuple:
        """The same, a prefix of it, a prefix with another ending, or the same without its middle."""
        cut = max(len(prompt) - self.draw.choice((1, 2, 4, 5, 30, 70, self.draw.randrange(len(prompt)))), 1)
        ending = self.tokens(self.draw.choice((1, 10, 70)))
        return self.draw.choice(
            (prompt, prompt, prompt[:cut], prompt[:cut] + ending, prompt[: cut // 2 + 1] + prompt[cut:])
        )

    def prompt(self) -> tuple:
        prompt = self.any_prompt()
        if len(prompt) > min(LONG) // 2:
            if self.credit < 0:
                return prompt[: self.draw.choice(SHORT)]
            self.credit -= len(prompt)
        return prompt

    def any_prompt(self) -> tuple:
        if not self.completions or self.chance(0.2):
            return self.new_prompt()
        earlier = self.recent(self.completions)
        if self.chance(0.6):
            return self.related(earlier.inputs[0])
        whole = earlier.inputs[0] + tuple(self.answer(earlier))
        # A slot holds all but the last token of its answer.
        return self.draw.choice((whole, whole[:-1], whole + self.tokens(self.draw.choice((1, 10, 70)))))

    def fields(self) -> dict:
        fields = {"n_predict": self.draw.choice((1, 1, 2, 6, 12)), **self.draw.choice(SAMPLINGS)}
        if fields["temperature"]:
            fields["seed"] = self.draw.randrange(100)
        if self.chance(0.25):
            fields["stream"] = True
        if self.chance(0.1):
            fields["cache_prompt"] = False
        if self.chance(0.7 if "slots" in self.features else 0.15):
            fields["id_slot"] = self.slot()
        return {**fields, **self.adapter()}

    def slot(self) -> int:
        return self.draw.choice((0, 0, 0, 1, self.draw.randrange(SLOTS)))

    def adapter(self) -> dict:
        chosen = "lora" in self.features and self.chance(0.5)
        return {"lora": [{"id": 0, "scale": self.draw.choice(SCALES)}]} if chosen else {}

    def complete(self) -> Action:
        self.completions.append(Action("complete", (self.prompt(),), self.fields()))
        return self.completions[-1]

    def several(self) -> Action:
        """Prompts or completions in one request. The latter are greedy, so that each has the cold answer."""
        action = self.complete()
        fields = {name: value for name, value in action.fields.items() if name not in ("stream", "id_slot")}
        if self.chance(0.5):
            return Action("complete", (*action.inputs, self.prompt()), fields)
        fields.pop("mirostat", None)
        return replace(action, fields={**fields, "temperature": 0, "n_cmpl": self.draw.choice((2, 3))})

    def cancel(self) -> Action:
        """The client hangs up once it has `n_predict` tokens of a long answer, or before the first."""
        action = self.complete()
        fields = {**action.fields, "stream": True, "n_predict": self.draw.choice((0, 1, 3))}
        return replace(action, kind="cancel", fields=fields)

    def chat(self) -> Action:
        """A new one, an earlier one again, its next turn, or its last turn in other words."""
        words = " ".join(self.draw.choices(("ba", "de", "ko", "mu", "ti"), k=self.draw.choice((1, 5, 30))))
        turns = (words,)
        if self.chats and self.chance(0.8):
            earlier = self.recent(self.chats)
            turns = earlier.inputs
            turns = self.draw.choice((turns, (*turns, self.answer(earlier), words), (*turns[:-1], words)))
        self.chats.append(Action("chat", turns[-5:], self.fields()))
        return self.chats[-1]

    def embed(self) -> Action:
        texts = []
        for _ in range(self.draw.choice((1, 1, 2, 5))):
            earlier = self.texts + [action.inputs[0] for action in self.completions[-1:]]
            text = self.related(self.recent(earlier)) if earlier and self.chance(0.6) else self.new_prompt()
            texts.append(text[:200])  # the server refuses a text that is longer than a micro-batch
        self.texts += texts
        return Action("embed", tuple(texts))

    def manage_slot(self) -> Action:
        kind = (
            self.draw.choice(("save", "save", "restore", "restore", "restore", "erase"))
            if self.saved
            else "save"
        )
        fields = {"id_slot": self.slot()}
        if kind != "erase":
            fields["filename"] = self.draw.choice(FILES if kind == "save" else self.saved)
            self.saved.append(fields["filename"])
        return Action(kind, (), fields)

    def request(self) -> Action:
        weights = {self.complete: 6, self.several: 1, self.cancel: 1, self.chat: 1.5}
        weights[self.embed] = 12 if "embeddings" in self.features else 0
        return self.draw.choices(list(weights), list(weights.values()))[0]()

    def step(self) -> Step:
        self.credit += INCOME
        # These two come alone. Which scale a request beside the first got would be a race, and a request
        # that is queued behind the second can be left waiting until another one ends.
        if "lora" in self.features and self.chance(0.15):
            return [Action("adapter", (), {"id": 0, "scale": self.draw.choice(SCALES)})]
        if "slots" in self.features and self.completions and self.chance(0.35):
            return [self.manage_slot()]
        return [self.request() for _ in range(self.draw.choice((2, 3, 6)) if self.chance(0.15) else 1)]


def shared_length(one: tuple, other: tuple) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


def describe(steps: Sequence[Step], answer: Callable[[Action], Sequence]) -> str:
    """One line for each action, which gives a prompt by what it shares with an earlier prompt and answer."""
    lines, earlier = [], {}

    def origin(prompt: tuple) -> str:
        shared, source = max(
            ((shared_length(prompt, text), n) for text, n in earlier.items()), default=(0, 0)
        )
        return f"{len(prompt)} tokens" + (f" ({shared} as in step {source})" if shared else "")

    for number, step in enumerate(steps, 1):
        for action in step:
            inputs = map(repr if action.kind == "chat" else origin, action.inputs)
            lines.append(" ".join([f"{number:4}", action.kind, *inputs, str(action.fields)]))
            if action.kind != "chat":
                earlier.update(dict.fromkeys(action.inputs, number))
            if action.kind == "complete":
                earlier[action.inputs[0] + tuple(answer(action))] = number
    return "\n".join(lines)

"""A model's chat template, rendered as llama-server renders it."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

Message = Mapping[str, Any]

_SAMPLE = "a sample of content"
# llama-server singles out gpt-oss's template by this.
_HARMONY = "<|channel|>"


class ChatError(ValueError):
    """The model has no usable template, or the messages do not suit it."""


def _refuse(cause: str) -> NoReturn:
    raise jinja2.TemplateError(cause)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter is for HTML: it escapes characters and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _compile(source: str) -> jinja2.Template:
    # A template comes with a downloaded model, so it may not reach Python's objects.
    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ChatError(f"line {error.lineno} of the chat template is not valid Jinja: {error}") from error


def _checked(number: int, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ChatError(f'message {number} is not an object with a "role"')
    if message.get("tool_calls") or message["role"] == "tool":
        raise ChatError(f"message {number} uses a tool, which is not supported: give the prompt as text")
    if not isinstance(message.get("content"), str):
        raise ChatError(f'the "content" of message {number} is not a string')
    optional = {name: message[name] for name in ("reasoning_content", "name") if message.get(name)}
    for name, value in optional.items():
        if not isinstance(value, str):
            raise ChatError(f'the "{name}" of message {number} is not a string')
    return {"role": message["role"], "content": message["content"], **optional}


def _in_parts(message: Message) -> dict[str, Any]:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


class Template:
    """`bos` and `eos` are the texts of those tokens, and the flags say whether the tokenizer adds them."""

    def __init__(
        self, source: str, bos: str = "", eos: str = "", adds_bos: bool = False, adds_eos: bool = False
    ) -> None:
        self.source, self._template = source, _compile(source)
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._added = (bos if adds_bos else "", eos if adds_eos else "")
        user = {"role": "user", "content": _SAMPLE}
        self._needs_parts = not self._shows_sample([user]) and self._shows_sample([_in_parts(user)])
        opening = [{"role": "system", "content": _SAMPLE}, {"role": "user", "content": "Hello"}]
        self._takes_system = self._shows_sample(opening) or self._shows_sample([*map(_in_parts, opening)])

    @classmethod
    def of_model(cls, path: str | os.PathLike[str]) -> Template:
        """Reads only the file's vocabulary."""
        import llama_cpp  # slow to import, and only this needs it

        level = llama_cpp._logger.logger.level
        llama_cpp._logger.set_verbose(False)
        try:
            settings = llama_cpp.llama_model_default_params()
            settings.vocab_only = True
            model = llama_cpp.llama_model_load_from_file(os.fsencode(path), settings)
        finally:
            llama_cpp._logger.logger.setLevel(level)
        if not model:
            raise ChatError(f"llama-cpp-python cannot read the vocabulary of {os.fspath(path)}")
        try:
            source = llama_cpp.llama_model_chat_template(model, None)
            if not source:
                raise ChatError(f"{os.fspath(path)} has no chat template: give the prompt as text")
            vocabulary = llama_cpp.llama_model_get_vocab(model)
            bos, eos = (
                llama_cpp.llama_vocab_get_text(vocabulary, token).decode() if token >= 0 else ""
                for token in (llama_cpp.llama_vocab_bos(vocabulary), llama_cpp.llama_vocab_eos(vocabulary))
            )
            adds = (
                llama_cpp.llama_vocab_get_add_bos(vocabulary),
                llama_cpp.llama_vocab_get_add_eos(vocabulary),
            )
            return cls(source.decode(), bos, eos, *adds)
        finally:
            llama_cpp.llama_model_free(model)

    def _apply(self, messages: Sequence[Message], variables: Mapping[str, object]) -> str:
        defaults = {
            "enable_thinking": True,
            "date_string": time.strftime("%d %b %Y"),
            "datetime": time.strftime("%b %d %Y"),
        }
        try:
            return self._template.render({**self._tokens, **defaults, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and can fail as any does
            raise ChatError(f"the chat template refuses these messages: {error}") from error

    def _shows_sample(self, messages: Sequence[Message]) -> bool:
        try:
            return _SAMPLE in self._apply(messages, {})
        except ChatError:
            return False

    def _adapted(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What llama-server changes before a template sees the messages."""
        for message in messages:
            if _HARMONY in self.source and "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            if _HARMONY not in self.source and message["role"] == "developer":
                message["role"] = "system"
        if not self._takes_system and len(messages) > 1 and messages[0]["role"] == "system":
            system = messages.pop(0)
            messages[0]["content"] = system["content"] + "\n" + messages[0]["content"]
        return [*map(_in_parts, messages)] if self._needs_parts else messages

    def _after_reasoning(
        self, turns: list[dict[str, Any]], reasoning: str, variables: Mapping[str, object]
    ) -> str:
        """llama-server closes a reasoning model's thoughts, even empty ones, before a begun answer."""
        answer = {"role": "assistant", "reasoning_content": _SAMPLE, "content": _SAMPLE}
        pieces = self._apply(self._adapted([*turns, answer]), variables).rsplit(_SAMPLE, 2)
        if len(pieces) < 3 or "</think>" not in pieces[1]:
            raise ChatError(
                "with this model's template the last message cannot be the assistant's: make it a choice"
            )
        return pieces[0] + reasoning + pieces[1]

    def render(self, messages: Sequence[Message], variables: Mapping[str, object] | None = None) -> str:
        """The text of llama-server's /apply-template, where `variables` are its chat_template_kwargs.

        It ends where the assistant's answer begins, or within a last message that is the assistant's.
        Tokenize it with special tokens parsed, and with the BOS and EOS that the tokenizer adds.
        """
        if not isinstance(messages, (list, tuple)) or not messages:
            raise ChatError('"messages" is not a list of one or more messages')
        if not isinstance(variables or {}, Mapping):
            raise ChatError('"chat_template_kwargs" is not an object')
        turns = [_checked(number, message) for number, message in enumerate(messages, 1)]
        begun = turns.pop() if turns[-1]["role"] == "assistant" else None
        if begun and (not begun["content"] or not turns or turns[-1]["role"] == "assistant"):
            raise ChatError("a last message of the assistant must have content, and follow another's message")
        if begun and "think" in self.source:
            text = self._after_reasoning(turns, begun.get("reasoning_content", ""), variables or {})
        else:
            text = self._apply(self._adapted(turns), {**(variables or {}), "add_generation_prompt": True})
        text = text.removeprefix(self._added[0]).removesuffix(self._added[1])
        return text + begun["content"] if begun else text

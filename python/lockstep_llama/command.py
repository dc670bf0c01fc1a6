"""The lockstep command that pip installs. It starts the native one, and renders `messages` for it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import signal
import stat
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, NoReturn

from lockstep_llama import installation

if TYPE_CHECKING:
    from lockstep_llama.chat import Template

_STATUS_ERROR = 2
_MOST_BYTES = 64 << 20  # the native command refuses a longer line
_MESSAGES = b'"messages"'
_MARK = re.compile(r"\s*[{:,}]\s*")


def _fail(cause: object) -> NoReturn:
    print(f"lockstep: error: {cause}", file=sys.stderr, flush=True)
    os._exit(_STATUS_ERROR)


def _members(line: str) -> Iterator[tuple[str, str]]:
    """The name and the text of each member of a valid JSON object. An id is copied as it was written."""
    decoder, at = json.JSONDecoder(), 0
    while (mark := _MARK.match(line, at)) and "}" not in mark[0]:
        name, at = decoder.raw_decode(line, mark.end())
        colon = _MARK.match(line, at)
        assert colon
        _, at = decoder.raw_decode(line, colon.end())
        yield name, line[mark.end() : at]


def _rendered(line: bytes, template: Callable[[], Template]) -> bytes:
    """The line, with "text" or "context" in the place of "messages". Raises ValueError."""
    if _MESSAGES not in line or len(line) > _MOST_BYTES:
        return line
    try:
        text = line.decode("utf-8-sig")
        request = json.loads(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start + 1} is not UTF-8; save the text as UTF-8") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON at column {error.pos + 1}: {error.msg}") from error
    if not isinstance(request, dict) or request.get("messages") is None or "tokens" in request:
        return line
    for name in ("text", "context", "tools"):
        if request.get(name):
            raise ValueError(f'"{name}" does not go with "messages"')
    members = list(_members(text))
    if [name for name, _ in members].count("messages") > 1:
        raise ValueError('"messages" is given twice')
    prompt = template().render(request["messages"], request.get("chat_template_kwargs"))
    kept = [member for name, member in members if name not in ("messages", "text", "context")]
    name = "text" if request.get("choices") is None else "context"
    return ("{" + ", ".join([*kept, f'"{name}": {json.dumps(prompt)}']) + "}\n").encode()


def _file_places(argv: list[str]) -> list[int]:
    """Which of the words behind `lockstep score` are files. The usage says which flags take a value."""
    usage = subprocess.run([argv[0], "--help"], capture_output=True, text=True, check=False).stdout
    with_value = re.findall(r"(--[a-z-]+) (?:[A-Z]|on\|off)", usage)
    places: list[int] = []
    words = iter(enumerate(argv[2:], 2))
    for place, word in words:
        if word == "--":
            places += [later for later, _ in words]
        elif word in with_value:
            next(words, None)
        elif word == "-" or not word.startswith("-"):
            places.append(place)
    return places


def _may_hold_messages(source: IO[bytes]) -> bool:
    if not stat.S_ISREG(os.fstat(source.fileno()).st_mode):
        return True
    start = source.tell()
    with open(source.fileno(), "rb", closefd=False) as scout:
        found = any(_MESSAGES in line for line in iter(lambda: scout.readline(_MOST_BYTES), b""))
    os.lseek(source.fileno(), start, os.SEEK_SET)
    return found


def _score(argv: list[str], model: str, source: IO[bytes], name: str) -> NoReturn:
    """Feeds the native command line by line. The lines before a bad one get their answers."""
    child = subprocess.Popen(argv, stdin=subprocess.PIPE, close_fds=False)
    problems: list[str] = []
    os.set_blocking(source.fileno(), True)  # or a pause in the input would read as its end

    @functools.cache
    def template() -> Template:
        from lockstep_llama.chat import Template

        return Template.of_model(model)

    def feed(pipe: IO[bytes]) -> None:
        with contextlib.suppress(BrokenPipeError), pipe:
            number = 1
            try:
                while line := source.readline(_MOST_BYTES + 1):
                    pipe.write(_rendered(line, template))
                    pipe.flush()
                    number += 1
            except Exception as error:  # whatever it is, the rest of the input must not be dropped unsaid
                problems.append(f"{name}, line {number}: {error}")

    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: child.send_signal(received))
    # In a thread, because the native command may stop while the input is still open.
    threading.Thread(target=feed, args=[child.stdin], daemon=True).start()
    status = child.wait()
    if status == 0 and problems:
        _fail(problems[0])
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no other action
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _score_if_messages(argv: list[str]) -> None:
    """Returns if the native command can read the input itself, or say what is wrong with the words."""
    places = _file_places(argv)
    if len(places) not in (1, 2):
        return
    path = argv[places[1]] if places[1:] else "-"
    try:
        source = open(0 if path == "-" else path, "rb", closefd=path != "-")  # noqa: SIM115
    except OSError:
        return
    if _may_hold_messages(source):
        words = [word for place, word in enumerate(argv) if place not in places[1:]]
        _score(words, argv[places[0]], source, "standard input" if path == "-" else path)


def main() -> NoReturn:
    words = sys.argv[1:]
    try:
        plugin = installation.own_plugin() or installation.plugin()
        argv = [str(installation.command(plugin)), *words]
    except FileNotFoundError as error:
        _fail(error)
    if words and not words[0].startswith("-"):
        if not any(word.partition("=")[0] == "--plugin" for word in words):
            installation.warn_of_unused_gpu(plugin)
        # A tool has its own llama.cpp. A --host of the user's comes later, and so wins.
        if words[0] != "run" and not os.environ.get("LOCKSTEP_HOST") and (host := installation.host()):
            argv[2:2] = ["--host", str(host)]
        if words[0] == "score":
            _score_if_messages(argv)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would hand that on
        signal.signal(number, signal.SIG_DFL)
    os.execv(argv[0], argv)

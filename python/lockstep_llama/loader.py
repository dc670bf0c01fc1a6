"""Runs llama-cpp-python on the Lockstep plugin, or raises. Left alone, it quietly uses the CPU."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, cast
from unittest import mock

import llama_cpp

from lockstep_llama import installation
from lockstep_llama.errors import LockstepError

_REGISTRY = b"Lockstep"
_GPU = 1  # ggml's device type
_HANDLE = ctypes.c_void_p
_lock = threading.RLock()


def _call(name: str, result: Any, *arguments: Any) -> Any:
    """Calls the ggml that libllama is linked to, whichever copy that is."""
    return ctypes.CFUNCTYPE(result)((name, llama_cpp.llama_cpp._lib))(*arguments)


def _registry() -> ctypes.c_void_p:
    return _HANDLE(_call("ggml_backend_reg_by_name", _HANDLE, _REGISTRY))


def _gpus() -> list[tuple[str, bool]]:
    """The devices that llama.cpp puts layers on, and whether each is the plugin's."""
    count = _call("ggml_backend_dev_count", ctypes.c_size_t)
    devices = [_HANDLE(_call("ggml_backend_dev_get", _HANDLE, ctypes.c_size_t(i))) for i in range(count)]
    return [
        (
            _call("ggml_backend_dev_name", ctypes.c_char_p, device).decode(),
            _call("ggml_backend_dev_backend_reg", _HANDLE, device) == _registry().value,
        )
        for device in devices
        if _call("ggml_backend_dev_type", ctypes.c_int, device) == _GPU
    ]


def _backends_opened() -> int:
    address = _call("ggml_backend_reg_get_proc_address", _HANDLE, _registry(), b"lockstep_backends_opened")
    if not address:
        raise LockstepError("the plugin is older than this loader: build it again")
    return cast("Callable[[], int]", ctypes.CFUNCTYPE(ctypes.c_int)(address))()


def load_plugin(plugin: str | os.PathLike[str] | None = None) -> list[str]:
    """Loads libggml-lockstep.so and returns the names of its devices.

    The default is GGML_BACKEND_PATH, or else the plugin that came with this package.
    A process has one plugin, so once it is loaded the path is not looked at.
    """
    with _lock:
        if not _registry():
            try:
                path = installation.plugin(plugin)
            except FileNotFoundError as error:
                raise LockstepError(str(error)) from None
            _call("ggml_backend_load", _HANDLE, os.fsencode(path))
            if not _registry():
                raise LockstepError(f"{path} is not the plugin, or it refused this llama.cpp: see stderr")
        gpus = _gpus()
    if not any(is_ours for _, is_ours in gpus):
        raise LockstepError("the plugin offers no device: see stderr")
    if rivals := [name for name, is_ours in gpus if not is_ours]:
        raise LockstepError(
            f"llama.cpp would also use {', '.join(rivals)}: install llama-cpp-python with no GPU backend"
        )
    return [name for name, _ in gpus]


def open_model(
    model_path: str | os.PathLike[str], plugin: str | os.PathLike[str] | None = None, **settings: Any
) -> llama_cpp.Llama:
    """llama_cpp.Llama on the plugin. By default every layer is on its devices, and flash attention is on."""
    for name in ("offload_kqv", "op_offload"):
        if settings.get(name) is not None and not settings[name]:
            raise LockstepError(f"{name}=False hands work to llama.cpp's CPU backend: leave it out")
    with _lock:
        load_plugin(plugin)
        before = _backends_opened()
        settings = {"n_gpu_layers": -1, "flash_attn": True, **settings}
        # With verbose=False the package discards stderr while a model loads, and the plugin warns only once.
        with mock.patch("llama_cpp._internals.suppress_stdout_stderr", lambda **_: contextlib.nullcontext()):
            model = llama_cpp.Llama(os.fspath(model_path), **settings)
        if _backends_opened() == before:
            model.close()
            raise LockstepError("with these settings llama.cpp chose no device of the plugin")
    return model

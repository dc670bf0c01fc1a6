"""The Python package of this checkout, on the build under test."""

import os
import sys
from unittest import mock

import support

from toolkit.process import clean_environment

FOLDER = support.ROOT / "python"
sys.path.insert(0, str(FOLDER))
import lockstep_llama  # noqa: E402

LockstepError = lockstep_llama.LockstepError


def load(test, path, env=None, **settings):
    """A Model that is closed after the test."""
    with mock.patch.dict(os.environ, clean_environment(env or {}), clear=True):
        model = lockstep_llama.Model(path, **{"plugin": support.PLUGIN, "host": support.HOST, **settings})
    test.addCleanup(model.close)
    return model


def environment(*folders):
    """For a Python program that finds the package, the plugin and the host by itself."""
    return {
        "PYTHONPATH": ":".join(map(str, [FOLDER, *folders])),
        "PYTHONDONTWRITEBYTECODE": 1,
        "GGML_BACKEND_PATH": support.PLUGIN,
        "LOCKSTEP_HOST": support.HOST,
    }

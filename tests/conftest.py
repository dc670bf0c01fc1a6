"""Hands the settings of tests/run to its workers. Plain `pytest` tests with the defaults."""

import pickle

import pytest

import settings

NAMES = ("build", "host", "models", "peer", "newest_host", "newest_host_failure", "other_hosts")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["settings"] = pickle.dumps({name: getattr(settings, name) for name in NAMES})


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        vars(settings).update(pickle.loads(config.workerinput["settings"]))

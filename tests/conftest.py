"""Keeps the tests away from the user's cache and from each other's plans, and ends the ranks that they share."""

import os
import tempfile

import pytest

from tests.ranks import close_idle_ranks, forget_plans, solve_on_one_thread, spare_the_collector


def pytest_configure(config):
    config.add_cleanup(close_idle_ranks)
    solve_on_one_thread()
    # Workers and ranks inherit the variable, so one run measures each mesh once.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="autopar-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["AUTOPAR_CACHE"] = folder.name
    if config.getoption("numprocesses", None):
        # The workers have a core each. More threads of OpenMP or BLAS would only spin on their neighbours'.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _no_earlier_plans():
    forget_plans()


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    spare_the_collector()

import os

import pytest

from tests import mock_cuda
from tests.mock_cuda.plugin import _mock_reports, lazy_mock, mock  # noqa: F401

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_CUDA = pytest.param("cuda:0", id="cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that need large peers")
    parser.addoption("--gpu", action="store_true", help="run the tests that a real GPU can, and only those")
    parser.addoption("--results", metavar="FILE", help="append each test's outcome to FILE as it comes")


def pytest_configure(config):
    if (path := config.getoption("--results")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Results(path))


class _Results:
    """A run that is cut short, as on a borrowed machine, still leaves what it found."""

    def __init__(self, path):
        self._path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            with open(self._path, "a", encoding="utf-8") as file:  # noqa: PTH123
                print(report.outcome, report.nodeid, file=file)
                if not report.passed:
                    print(report.longreprtext, file=file)


def _back_ends(item):
    """Where a test can run."""
    if item.get_closest_marker("card"):
        return {"card"}
    if item.get_closest_marker("mock") or "mock" in item.fixturenames:
        return {"mock"}
    return {"mock", "card"} if item.get_closest_marker("gpu") else {"cpu"}


def pytest_collection_modifyitems(config, items):
    # On the mock, --gpu rehearses a card's run with the tests that both can serve.
    needed = {"mock"} if mock_cuda.ACTIVE else set()
    needed |= {"card"} if config.getoption("--gpu") else set()

    def wanted(item):
        fits = (needed or {"cpu"}) <= _back_ends(item)
        once = item.get_closest_marker("once")
        repeated = once and once.args[0] != os.environ.get("MOCK_CUDA_SCHEDULE", once.args[0])
        return fits and not repeated and (config.getoption("--slow") or not item.get_closest_marker("slow"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)


def _refuse_skip(report, config):
    if report.skipped and config.getoption("--gpu"):
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "an expected failure"
        report.outcome, report.longrepr = "failed", f"With --gpu a skip is a failure. {reason}"
        vars(report).pop("wasxfail", None)
    return report


def pytest_terminal_summary(terminalreporter, config):
    back_end = "a real GPU" if config.getoption("--gpu") else "the real CPU"
    if mock_cuda.ACTIVE:
        schedule, seed = os.environ.get("MOCK_CUDA_SCHEDULE", "lazy"), os.environ.get("MOCK_CUDA_SEED", 0)
        seeded = f" with MOCK_CUDA_SEED={seed}" * (schedule == "random")
        back_end = f"mock CUDA libraries, not a GPU ({schedule} schedule{seeded})"
    terminalreporter.write_line(f"Passed on {back_end}: {len(terminalreporter.stats.get('passed', []))}")


@pytest.fixture(params=[_CUDA])
def cuda_device(request):
    """`"cuda:0"`, on the mock or on a card."""
    return request.param


@pytest.fixture(params=["cpu", _CUDA])
def device(request):
    """`"cpu"`, then `"cuda:0"` on the mock or on a card."""
    return request.param

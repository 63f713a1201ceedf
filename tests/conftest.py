"""Puts the whole test run into network and mount namespaces of its own."""

import ctypes
import gc
import os
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from flowlab import record
from tests.lab import last_logged

CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000
RELEASE = "2b4f961"
SLOWEST = ("kernels", "end_to_end", "svcbrokerd", "providers", "build", "flowlab", "flowstream")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | CLONE_NEWNS) != 0:
        cause = os.strerror(ctypes.get_errno())
        raise pytest.UsageError(f"the tests need root, for namespaces of their own: {cause}")
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    subprocess.run(["mount", "--make-rshared", "/"], check=True)
    # Named namespaces and labs live under /run: a fresh one goes away with the test run.
    subprocess.run(["mount", "-t", "tmpfs", "tests", "/run"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # A background job ignores Ctrl-C, and the programs under test would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Folders with few but slow tests come first, so that no worker ends long after the others."""

    def rank(item):
        folder = item.path.parent.name
        return SLOWEST.index(folder) if folder in SLOWEST else len(SLOWEST)

    items.sort(key=rank)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A rare failure can only be explained by what the daemons did just before it."""
    report = yield
    if report.failed:
        report.sections += [(f"lab {name}", last_logged(name)) for name in record.names()]
    return report


def pytest_collection_finish():
    # Else each full collection walks all that the test modules imported.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


@pytest.fixture(scope="session")
def shared_inputs():
    folder = Path(__file__).resolve().parents[2] / "shared" / "inputs"
    if not folder.is_dir():
        pytest.skip("../shared/inputs is absent")
    return folder


@pytest.fixture(scope="session")
def checkout():
    """The last release, as git has it. The daemons' user must be able to read it."""
    folder, root = Path("/run/released"), Path(__file__).parents[1]
    folder.mkdir(mode=0o755)
    git = ["git", "-c", f"safe.directory={root}", "-C", root, "archive", RELEASE]
    archive = subprocess.run(git, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder

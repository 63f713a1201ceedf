"""A Python that was built for old systems lacks some system calls, as conda-forge's does."""

from tests.end_to_end.domain import Domain, route, setup

LACKING = """import os, signal
del os.memfd_create, os.pidfd_open, signal.pidfd_send_signal
"""


def test_the_daemons_the_worker_and_the_lab_do_without_them(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(LACKING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Domain(platforms=("edge",)) as lab:
        lab.exec("edge", "python", "-c", "import os; assert not hasattr(os, 'memfd_create')")
        lab.do(setup(0, route(names=("edge",), pms={"edge": [("Shaper", "DELAY 1ms")]})))
        lab.sigmgr("edge", "restart")
        lab.await_traffic([0])

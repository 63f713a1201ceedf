"""Every way to install, from a clone of the working tree, with no network."""

import os
import shutil
import subprocess
import sys
import tarfile
import venv
from pathlib import Path

import pytest

from flowsig import __version__

ROOT = Path(__file__).resolve().parents[2]
WHEELHOUSE = Path(sys.prefix, "wheelhouse")
PYTHON = os.path.realpath(sys.executable)
# Nothing of the checkout or its environment is in reach.
ENV = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": str(WHEELHOUSE),
    "PIP_NO_CACHE_DIR": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}
MANAGER = {"svcmgrd"}
BROKER = {"svcbrokerd"}
TOOLS = {"clickc", "flowbench", "flowcheck", "flowtrace"}
PLATFORM = {"sigmgr", "signald", "transportd", "flowstream", "flowstream_exec.py", "flowlab"}


def run(*command, cwd="/"):
    done = subprocess.run(command, cwd=cwd, env=ENV, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def names(folder):
    return {each.name for each in folder.iterdir()}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    assert WHEELHOUSE.is_dir(), "run ./run setup first"
    folder = tmp_path_factory.mktemp("clone")
    git = ["git", "-c", f"safe.directory={ROOT}", "-c", "user.name=t", "-c", "user.email=t@t"]
    listed = ROOT / ".dist-files"
    files = (
        listed.read_text()
        if listed.exists()
        else run(*git, "ls-files", "-co", "--exclude-standard", cwd=ROOT)
    )
    for name in files.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    for step in (["init"], ["add", "--force", "."], ["commit", "-m", "The working tree"]):
        run(*git, *step, cwd=folder)
    run("./configure", f"PYTHON={PYTHON}", cwd=folder)
    run("make", cwd=folder)
    return folder


def install(clone, *options, destdir=""):
    run("./configure", f"PYTHON={PYTHON}", *options, cwd=clone)
    run("make", "install", f"DESTDIR={destdir}", cwd=clone)


@pytest.fixture
def example(tmp_path):
    """The published example where it is at hand, else the project's own."""
    published = ROOT.parent / "shared/inputs/three-platforms.svc"
    own = [ROOT / "examples/three-platforms.svc", ROOT / "examples/three-platforms-delete.svc"]
    file = tmp_path / "example.svc"
    file.write_text(
        "".join(each.read_text() for each in ([published] if published.exists() else own))
    )
    return file


def assert_runs(commands, example):
    flowlab = commands / "flowlab"
    run(flowlab, "up", example, "--name", "installed")
    try:
        shown = run(flowlab, "exec", "installed", "operator", commands / "svcmgrd", "-k", example)
    finally:
        run(flowlab, "down", "installed")
    assert " set up in " in shown
    assert " deleted in " in shown


def assert_helps(share):
    assert names(share / "man/man1") == {f"{each}.1" for each in MANAGER | PLATFORM | TOOLS}
    assert ".SS sigmgr pki sign" in (share / "man/man1/sigmgr.1").read_text()

    def completed(*words):
        script = """. "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); "_$1"; echo ${COMPREPLY[*]}"""
        return run("bash", "-c", script, share / "bash-completion/completions" / words[0], *words)

    assert completed("sigmgr", "-c", "stop", "do") == "doctor\n"
    assert completed("sigmgr", "pki", "sign", "p") == "platform\n"
    assert completed("sigmgr", "pki", "sign", "platform", "x", "--v") == "--via\n"
    assert completed("clickc", "run", "--engine", "") == "kernel interp\n"
    assert completed("svcmgrd", "service-l") == "service-list\n"


@pytest.mark.long
def test_make_install_and_uninstall(clone, example, tmp_path):
    prefix = tmp_path / "a prefix"
    install(clone, f"--prefix={prefix}", "--disable-inter-as-nni-support")
    assert names(prefix / "bin") == MANAGER | PLATFORM | TOOLS
    assert (prefix / "share/doc/flowsig/examples/three-platforms.svc").exists()
    plugins = prefix / "lib/flowsig/plugins"
    assert names(plugins) == {each.name for each in ROOT.glob("plugins/*.py")}
    routed = subprocess.check_output(plugins / "route_in_order.py", input=b'{"fpr": {"fpros": []}}')
    assert routed.startswith(b'{"ok": true')
    assert_runs(prefix / "bin", example)
    assert_helps(prefix / "share")
    units = sorted((prefix / "lib/systemd/system").iterdir())
    assert [each.name for each in units] == ["flowsig-protect.service", "sigmgr.service"]
    assert f"ExecStart='{prefix}/bin/sigmgr' run" in units[1].read_text()
    assert run("git", "status", "--short", cwd=clone) == ""

    # Again, as an upgrade: what is left out goes, and the edited file stays and is the one read.
    edited = "[signald]\nsecurity = none\nservice-api-port = 9\n"
    (prefix / "etc/svcmgrd.conf").write_text(edited)
    install(clone, f"--prefix={prefix}", "--disable-internal-nni-support")
    assert names(prefix / "bin") == MANAGER | BROKER | TOOLS
    status = subprocess.run([prefix / "bin/svcbrokerd", "status"], env=ENV, capture_output=True)
    assert f"{prefix}/etc/svcbrokerd.conf: [svcbrokerd] needs provider" in status.stderr.decode()
    (packages,) = prefix.glob("lib/flowsig/lib/python*/site-packages")
    assert not names(packages) & PLATFORM
    asked = subprocess.run([prefix / "bin/svcmgrd", "service-list"], env=ENV, capture_output=True)
    assert b"cannot reach 127.0.0.1 port 9:" in asked.stderr

    run("make", "uninstall", cwd=clone)
    assert set(prefix.rglob("*")) == {prefix / "etc", prefix / "etc/svcmgrd.conf"}
    assert (prefix / "etc/svcmgrd.conf").read_text() == edited


@pytest.mark.long
def test_a_staged_platform(clone, tmp_path):
    install(clone, "--disable-service-uni-support", destdir=tmp_path)
    assert names(tmp_path / "usr/local/bin") == PLATFORM | BROKER | TOOLS
    assert names(tmp_path / "etc") == {"sigmgr.conf", "svcbrokerd.conf", "logrotate.d"}
    assert not list(tmp_path.rglob("svcmgrd"))
    launcher = (tmp_path / "usr/local/bin/sigmgr").read_text()
    assert launcher.startswith("#!/usr/local/lib/flowsig/bin/python\n")
    assert (tmp_path / "usr/local/bin/sigmgr").resolve().is_relative_to(tmp_path)
    run("make", "uninstall", f"DESTDIR={tmp_path}", cwd=clone)
    assert names(tmp_path) == set()


@pytest.mark.long
def test_the_tarball_is_whole_and_needs_no_autotools(clone, tmp_path):
    run("make", "dist", cwd=clone)
    name = f"flowsig-{__version__}"
    with tarfile.open(clone / f"{name}.tar.gz") as tarball:
        packed = {each.removeprefix(f"{name}/") for each in tarball.getnames()}
    assert set(run("git", "ls-files", cwd=clone).splitlines()) <= packed
    run("tar", "-xf", clone / f"{name}.tar.gz", cwd=tmp_path)
    assert "Generated by GNU Autoconf" in (tmp_path / name / "configure").read_text()
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    run(f"../{name}/configure", f"PYTHON={PYTHON}", cwd=elsewhere)
    run("make", "dist", cwd=elsewhere)
    assert (elsewhere / f"{name}.tar.gz").exists()


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_pip_install(clone, example, tmp_path, source):
    (wheel,) = clone.glob("build/wheels/flowsig-*.whl")
    venv.create(tmp_path / "venv", symlinks=True)
    commands = tmp_path / "venv/bin"
    pip = [sys.executable, "-m", "pip", "--python", commands / "python"]
    run(*pip, "install", "--no-compile", wheel if source == "wheel" else f"git+{clone.as_uri()}")
    assert names(commands) >= MANAGER | PLATFORM
    assert_runs(commands, example)

"""Builds, installs and uninstalls for the Makefile, from what pyproject.toml lists.

Flowsig and its dependencies go into a virtual environment of their own, so they neither need
nor disturb the system's Python packages. Only `build` uses the network.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((SOURCE / "pyproject.toml").read_text())
WHEELS = Path("build/wheels")
MAX_SHEBANG_BYTES = 127

LAUNCHER = """\
{shebang}
import os
import sys

os.environ["FLOWSIG_SYSCONFDIR"] = {sysconfdir!r}

from {module} import {function}

sys.exit({function}())
"""


def pip(*arguments: str | Path) -> None:
    python = Path(sys.executable)
    if importlib.util.find_spec("pip") is None:
        python = Path("build/pip/bin/python")
        if not python.with_name("pip").exists():
            venv.create("build/pip", with_pip=True, symlinks=True)
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    subprocess.run([python, "-m", "pip", "--quiet", *arguments], env=os.environ | quiet, check=True)


def build() -> None:
    """Does nothing if the sources are as they were, as under `sudo make install`."""
    digest = hashlib.sha256(f"{sys.version_info[:2]}{PROJECT}".encode())
    for package in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        for file in sorted((SOURCE / package).rglob("*")):
            if file.is_file() and file.suffix != ".pyc":
                digest.update(bytes(file.relative_to(SOURCE)) + file.read_bytes())
    stamp = WHEELS / f"sources-{digest.hexdigest()}"
    if not stamp.exists():
        shutil.rmtree(WHEELS, ignore_errors=True)
        pip("wheel", "--wheel-dir", WHEELS, SOURCE)
        stamp.touch()


class Installation:
    """Notes all that it makes outside its own folder, so that just that can be removed."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.home = self.staged(options.libdir)
        self.record = self.home / "installed.json"
        self.files: list[str] = []
        self.folders: list[str] = []
        self.samples: dict[str, str] = {}
        """The text of each configuration file as it was installed."""
        if self.record.exists():
            made = json.loads(self.record.read_text())
            self.files, self.folders, self.samples = made["files"], made["folders"], made["samples"]

    def staged(self, path: str | Path) -> Path:
        return Path(f"{self.options.destdir}{path}").absolute()

    def install(self) -> None:
        if not self.record.exists() and self.home.exists() and any(self.home.iterdir()):
            sys.exit(f"{self.home} holds something else; choose another --prefix or --libdir")
        os.umask(0o022)
        self._remove_programs()
        self._make_folder(self.options.libdir)
        try:
            self._install()
        finally:
            made = {"files": self.files, "folders": self.folders, "samples": self.samples}
            self.record.write_text(json.dumps({"version": 1, **made}, indent=1))

    def _install(self) -> None:
        left_out: set[str] = set()
        configs = []
        for name, component in PROJECT["tool"]["flowsig"]["components"].items():
            if name in self.options.disabled.split():
                left_out.update(component["packages"])
            else:
                configs += component["config"]
        self._environment(left_out)
        commands = {
            name: entry_point
            for name, entry_point in PROJECT["project"]["scripts"].items()
            if entry_point.partition(".")[0] not in left_out
        }
        for name, entry_point in commands.items():
            self._command(name, entry_point)
        self._manuals(commands)
        self._units(commands)
        for name in configs:
            self._sample(name, (SOURCE / "etc" / name).read_text())
        for name in ("flowsig.lua", "grafana-dashboard.json"):
            target = self._new_file(self.options.datadir / "flowsig" / name)
            shutil.copyfile(SOURCE / "etc" / name, target)
        if not left_out >= {"signald", "svcbrokerd"}:
            self._sample("logrotate.d/flowsig", self._placed(SOURCE / "etc/flowsig.logrotate"))
            (self.home / "plugins").mkdir()
            for file in SOURCE.glob("plugins/*.py"):
                self._plugin(file)
        for pattern in ("README.md", "CHANGELOG.md", "LICENSE", "docs/**/*", "examples/**/*"):
            for file in SOURCE.glob(pattern):
                if file.is_file() and file.suffix != ".pyc":
                    shutil.copy(
                        file, self._new_file(self.options.docdir / file.relative_to(SOURCE))
                    )

    def _environment(self, left_out: set[str]) -> None:
        venv.create(self.home, symlinks=True)
        python = self.home / "bin/python"
        wheels = sorted(WHEELS.glob("*.whl"))
        pip("--python", python, "install", "--no-index", "--no-deps", "--no-compile", *wheels)
        # Scripts name the staging folder. Those that are wanted are written again.
        for script in python.parent.iterdir():
            if not script.is_symlink():
                script.unlink()
        (packages,) = self.home.glob("lib/python*/site-packages")
        for package in left_out:
            shutil.rmtree(packages / package)
        final = self.options.libdir / packages.relative_to(self.home)
        subprocess.run([python, "-Im", "compileall", "-qq", "-j0", "-d", final, packages])

    def _shebang(self) -> str:
        python = str(self.options.libdir / "bin/python")
        if len(f"#!{python}") <= MAX_SHEBANG_BYTES and " " not in python:
            return f"#!{python}"
        return f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n' '''"

    def _plugin(self, source: Path) -> None:
        """Runs on Flowsig's own interpreter, whichever `python3` is on the daemons' path."""
        text = source.read_text()
        is_program = text.startswith("#!")
        plugin = self.home / "plugins" / source.name
        plugin.write_text(self._shebang() + text[text.index("\n") :] if is_program else text)
        plugin.chmod(0o755 if is_program else 0o644)

    def _command(self, name: str, entry_point: str) -> None:
        module, _, function = entry_point.partition(":")
        launcher = self.home / "bin" / name
        launcher.write_text(
            LAUNCHER.format(
                shebang=self._shebang(),
                sysconfdir=str(self.options.sysconfdir),
                module=module,
                function=function,
            )
        )
        launcher.chmod(0o755)
        link = self._new_file(self.options.bindir / name)
        link.symlink_to(os.path.relpath(launcher.resolve(), link.parent.resolve()))

    def _manuals(self, commands: dict[str, str]) -> None:
        """Only Flowsig's own interpreter can import the parsers."""
        python, script = self.home / "bin/python", SOURCE / "build-aux/manuals.py"
        modules = [each.partition(":")[0] for each in commands.values()]
        made = json.loads(subprocess.check_output([python, "-IB", script, *modules]))
        for name, (page, bash, zsh) in made.items():
            shared = self.options.datadir
            self._new_file(self.options.mandir / f"man1/{name}.1").write_text(page)
            self._new_file(shared / "bash-completion/completions" / name).write_text(bash)
            self._new_file(shared / f"zsh/site-functions/_{name}").write_text(zsh)

    def _units(self, commands: dict[str, str]) -> None:
        for file in SOURCE.glob("etc/*.service"):
            if re.findall(r"ExecStart=/usr/bin/(\S+)", file.read_text())[0] in commands:
                self._new_file(self.options.unitdir / file.name).write_text(self._placed(file))

    def _placed(self, file: Path) -> str:
        """The files of etc/ name the commands in /usr/bin."""
        return re.sub(
            r"/usr/bin/(\w+)",
            lambda found: shlex.quote(str(self.options.bindir / found[1])),
            file.read_text(),
        )

    def _sample(self, name: str, text: str) -> None:
        path = self.options.sysconfdir / name
        if os.path.lexists(self.staged(path)):
            print(f"keeping {self.staged(path)}")
            return
        self._make_folder(path.parent)
        self.samples[str(path)] = text
        self.staged(path).write_text(text)

    def _new_file(self, path: Path) -> Path:
        self._make_folder(path.parent)
        self.files.append(str(path))
        self.staged(path).unlink(missing_ok=True)
        return self.staged(path)

    def _make_folder(self, path: Path) -> None:
        self.folders += [
            str(each) for each in (path, *path.parents) if not self.staged(each).exists()
        ]
        self.staged(path).mkdir(parents=True, exist_ok=True)

    def _remove_programs(self) -> None:
        while self.files:
            self.staged(self.files.pop()).unlink(missing_ok=True)
        if self.record.exists():
            shutil.rmtree(self.home)

    def uninstall(self) -> None:
        self._remove_programs()
        for path, text in self.samples.items():
            file = self.staged(path)
            if file.is_file() and file.read_bytes() == text.encode():
                file.unlink()
            elif file.exists():
                print(f"keeping {file}, which was edited")
        for folder in sorted(self.folders, reverse=True):
            with contextlib.suppress(OSError):  # it holds something else by now
                self.staged(folder).rmdir()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("build", "install", "uninstall"))
    parser.add_argument("--destdir", default="")
    parser.add_argument("--disabled", default="")
    for folder in ("bindir", "libdir", "sysconfdir", "docdir", "datadir", "mandir", "unitdir"):
        parser.add_argument(f"--{folder}", type=Path, required=True)
    options = parser.parse_args()
    try:
        if options.action != "uninstall":
            build()
        if options.action == "install":
            Installation(options).install()
        elif options.action == "uninstall":
            Installation(options).uninstall()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot {options.action}: {error}")


if __name__ == "__main__":
    main()

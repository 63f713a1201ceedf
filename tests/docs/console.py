"""Runs the `console` blocks of a page, and compares what they print."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PROMPT = re.compile(r"([a-z]*)[$#] (.*)")
PROGRESS = re.compile(r"^\w+: (asking the heads|\w+ing \d+ of \d+: .*|)\n", re.M)
"""What a slow command adds. A terminal shows it only while the command runs."""


class Typed(NamedTuple):
    host: str
    command: str
    shown: list[str]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def typed_in(page):
    found = []
    for line in "".join(blocks(page, "console")).splitlines():
        if prompt := PROMPT.fullmatch(line):
            found.append(Typed(*prompt.groups(), []))
        else:
            found[-1].shown.append(line)
    return found


def script(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


class Console:
    """In a folder that looks like a checkout. `prefixes` enters each host that a prompt names."""

    def __init__(self, folder):
        self.folder, self.prefixes, self._functions = folder, {"": []}, ""
        self.stand_ins = folder / "stand-ins"
        self.stand_ins.mkdir()
        for name in ("run", "examples", ".venv"):
            (folder / name).symlink_to(ROOT / name)
        script(self.stand_ins / "sudo", 'exec "$@"')
        self.environment = {**os.environ, "PATH": f"{self.stand_ins}:{os.environ['PATH']}"}

    def type(self, typed):
        if typed.command.endswith("}"):
            self._functions += f"{typed.command}\n"
            return
        done = subprocess.run(
            [*self.prefixes[typed.host], "bash", "-c", self._functions + typed.command],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        said = f"{typed.command}\n{done.stdout}"
        assert bool(done.returncode) == any("failed" in each for each in typed.shown), said
        printed = PROGRESS.sub("", done.stdout)
        assert re.match("".join(map(_pattern, typed.shown)), printed), said


def _pattern(line):
    """`...` stands for any lines or for a line's end, and a time for any other."""
    if line == "...":
        return r"(?:.*\n)*?"
    pattern = re.escape(line).replace(re.escape("..."), ".*")
    return re.sub(r"[\d.\\]+( ?)ms", r"[\\d.]+\1ms", pattern) + r" *\n"

"""The source stays in pieces that a newcomer can take in."""

import tomllib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
SOURCES = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]


def test_no_folder_has_more_than_twenty_source_files():
    counts = Counter(file.parent for file in SOURCES)
    assert counts and not [folder for folder, count in counts.items() if count > 20]


def test_no_library_is_more_than_a_fifth_of_all():
    lines = Counter()
    for file in (ROOT / "flowsig").rglob("*.py"):
        lines[file.relative_to(ROOT).parts[1]] += file.read_text().count("\n")
    assert max(lines.values()) <= lines.total() / 5, lines

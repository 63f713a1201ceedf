"""Writes to a terminal or a pipe. Whatever a name or a reply holds, it comes out as text."""

import contextlib
import io
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from flowsig.runtime.cli import discard as discard
from flowsig.runtime.cli import has_colour
from flowsig.runtime.errors import StartError
from flowsig.runtime.logs import printable

BOLD, RED, GREEN, YELLOW = "1", "31", "32", "33"
VERDICT_COLOURS = {"holds": GREEN, "violated": RED, "cannot-tell": YELLOW}
_NO_WRAPPING = 1_000_000


class Terminal:
    """Prints lines and tables, with colour where it is wanted.

    If a pipe's reader goes away, as `head` does, the output is dropped, so that a command file
    never stops half way.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._has_colour = has_colour(stream)
        self.can_redraw = self._is_terminal and os.environ.get("TERM") != "dumb"
        self.is_unread = False
        """It is true once the pipe's reader has gone."""
        self._held: list[str] | None = None
        self._has_status = False
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def lines(self, *lines: str, colour: str = "") -> None:
        self._write("\n".join(self._coloured(_as_text(line), colour) for line in lines))

    def status(self, line: str) -> None:
        """Replaces the line that the cursor is in. It does nothing in a pipe."""
        if self.can_redraw and (line or self._has_status):
            self._has_status, width = bool(line), shutil.get_terminal_size().columns - 1
            self._write(f"\r{_as_text(line)[:width]}", end="\x1b[K")

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Prints a table without its empty columns, or nothing if it has no row."""
        from rich.console import Console
        from rich.table import Column, Table
        from rich.text import Text

        cells = [[_as_text(str(cell)) for cell in row] for row in rows]
        if not cells:
            return
        used = [index for index in range(len(headings)) if any(row[index] for row in cells)]
        columns = (Column(headings[index], overflow="fold") for index in used)
        table = Table(*columns, box=None, pad_edge=False)
        for row in cells:
            table.add_row(*(Text(row[index]) for index in used))
        console = Console(
            file=self._stream,
            width=None if self._is_terminal else _NO_WRAPPING,
            color_system="standard" if self._has_colour else None,
        )
        with console.capture() as drawn:
            console.print(table)
        self._write("\n".join(line.rstrip() for line in drawn.get().splitlines()))

    @contextlib.contextmanager
    def own_screen(self) -> Iterator[None]:
        """Uses the alternate screen for the block, and then restores the old contents."""
        self._write("\x1b[?1049h\x1b[?25l", end="")
        try:
            yield
        finally:
            self._write("\x1b[?25h\x1b[?1049l", end="")

    @contextlib.contextmanager
    def redrawn(self) -> Iterator[None]:
        """Replaces the screen's contents with what the block prints, without a flicker."""
        held: list[str] = []
        self._held = held
        try:
            yield
        finally:
            self._held = None
        self._write("\x1b[H" + "\n".join(held).replace("\n", "\x1b[K\n"), end="\x1b[J")

    def _coloured(self, text: str, colour: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if colour and self._has_colour else text

    def _write(self, text: str, end: str = "\n") -> None:
        if self._held is not None:
            self._held.append(text)
            return
        try:
            print(text, end=end, file=self._stream, flush=True)
        except BrokenPipeError:
            self.is_unread = True
            discard(self._stream)


def _as_text(text: str) -> str:
    return printable(text.replace("\t", " "))


def say(*lines: str, stream: TextIO | None = None) -> None:
    """Prints lines to standard output, or to `stream`."""
    Terminal(stream or sys.stdout).lines(*lines)


def complain(*lines: str) -> None:
    """Prints lines to standard error, in red."""
    Terminal(sys.stderr).lines(*lines, colour=RED)


def report(error: Exception) -> None:
    """Prints an error. Only a StartError keeps its line breaks, as others may quote users' text."""
    lines = str(error).split("\n") if isinstance(error, StartError) else [str(error)]
    complain(*lines, *getattr(error, "__notes__", ()))

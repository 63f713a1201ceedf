"""What all commands have in common: --help, --version, and how they end. It imports little."""

from __future__ import annotations

import argparse
import functools
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TextIO

from flowsig import __version__

Arguments = ParamSpec("Arguments")


def parser(
    name: str, description: str, examples: str, *version_flags: str, **options: Any
) -> argparse.ArgumentParser:
    """A program's main module offers the finished one as `parser()`, for its man page."""
    result = argparse.ArgumentParser(
        prog=name,
        description=description,
        epilog=examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **options,
    )
    result.add_argument(
        *version_flags, "--version", action="version", version=f"{name} {__version__}"
    )
    return result


def entry(main: Callable[Arguments, int]) -> Callable[Arguments, int]:
    """Ctrl-C and a reader that went away end `main` in silence, with the shell's statuses."""
    # What is imported by now stays. Taking it apart at exit would slow a short command.
    gc.freeze()

    @functools.wraps(main)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> int:
        try:
            try:
                return main(*arguments, **options)
            finally:
                if sys.stdout is not None:
                    sys.stdout.flush()
        except BrokenPipeError:
            discard(sys.stdout)
            return 128 + signal.SIGPIPE
        except KeyboardInterrupt:
            return 128 + signal.SIGINT

    return run


def discard(stream: TextIO) -> None:
    """Sends the rest nowhere, also what Python flushes as it exits."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def has_colour(stream: TextIO) -> bool:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return stream.isatty() and not is_plain

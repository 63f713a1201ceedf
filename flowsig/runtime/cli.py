"""What all commands share: --help, --version and exit statuses. It imports little, for speed."""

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
    """Returns a parser with --version and examples. Man pages are generated from each program's."""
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
    """Decorates `main`, so that Ctrl-C or a closed pipe ends it quietly with the shell's status."""
    # Collecting the imported modules at exit would slow a short command down.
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
    """Redirects a stream to /dev/null, including what Python flushes as it exits."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def has_colour(stream: TextIO) -> bool:
    """Returns whether the stream is a terminal, and neither NO_COLOR nor TERM forbids colour."""
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return stream.isatty() and not is_plain

"""Prints the platforms' times, which are microseconds since 1970."""

from datetime import UTC, datetime

from flowsig.lang.syntax import as_word
from flowsig.nslp.model import Unconfirmed


def iso(microseconds: int) -> str:
    return datetime.fromtimestamp(microseconds / 1e6, UTC).isoformat(timespec="microseconds")


def clock(microseconds: int) -> str:
    """Returns the time of day where the operator is."""
    return f"{datetime.fromtimestamp(microseconds / 1e6):%Y-%m-%d %H:%M:%S}"


def deadline(mark: Unconfirmed, what: str) -> str:
    """Tells the operator of a change that waits to be confirmed."""
    return f"it goes back at {clock(mark.until)}, unless you run: svcmgrd confirm {as_word(what)}"

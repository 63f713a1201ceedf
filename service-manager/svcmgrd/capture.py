"""Writes a PM's capture as pcap: what the PM holds, or what it copies from now on."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from flowsig.lang.steps import Follow, Send
from flowsig.nslp import uni
from flowsig.runtime.terminal import discard

if TYPE_CHECKING:
    from flowsig.client import Client
    from flowsig.client.captures import Capture


class Written(Struct):
    """How much of a capture has been written."""

    bytes: int = 0
    packets: int = 0


def unwritable(output: str) -> str | None:
    """Returns why a capture cannot be written there, or None."""
    if output == "-":
        return "a capture is binary: name a file, or use a pipe" if sys.stdout.isatty() else None
    if not output:
        return None
    if os.path.isdir(output):
        return f"cannot write {output}: it is a folder"
    folder = os.path.dirname(output) or "."
    if not os.path.isdir(folder):
        return f"cannot write {output}: there is no folder {folder}"
    if not os.access(output if os.path.exists(output) else folder, os.W_OK):
        return f"cannot write {output}: permission denied"
    return None


def save(client: Client, send: Send, written: Written) -> uni.Reply:
    """Writes a capture, and returns the last reply.

    A refusal at the start leaves the file alone.
    """
    from flowsig.client.captures import Capture

    assert isinstance(send.request, uni.CaptureRequest)
    capture = Capture(send.request, send.target)
    records, reply = capture.more(client), capture.reply
    if not reply.ok:
        return reply
    try:
        with _opened(send.output) as file:
            _write(file, reply.pcap, written)
            written.packets = len(records)
            if send.follow is not None:
                # Ctrl-C is how a capture without limits ends.
                with contextlib.suppress(KeyboardInterrupt):
                    return _follow(client, capture, send.follow, file, written)
    except OSError as error:
        if send.output == "-":
            discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            cause = f"cannot write {send.output}: {error.strerror}"
            return replace(reply, outcome=uni.Outcome.REFUSED, cause=cause)
    return reply


def _follow(
    client: Client, capture: Capture, limit: Follow, file: BinaryIO, total: Written
) -> uni.Reply:
    end = time.monotonic() + (limit.seconds or float("inf"))
    # No event is asked for, so it tells only that a pipe's reader has gone.
    reader = select.poll()
    reader.register(file, 0)
    while (left := end - time.monotonic()) > 0 and total.packets != (limit.packets or None):
        if not capture.reply.ok or reader.poll(min(left, capture.POLL_SECONDS) * 1000):
            break
        records = capture.more(client)[: limit.packets - total.packets if limit.packets else None]
        _write(file, b"".join(records), total)
        total.packets += len(records)
    return capture.reply


@contextlib.contextmanager
def _opened(output: str) -> Iterator[BinaryIO]:
    if output == "-":
        yield sys.stdout.buffer
    else:
        with open(output, "wb") as file:
            yield file


def _write(file: BinaryIO, data: bytes, written: Written) -> None:
    file.write(data)
    file.flush()
    written.bytes += len(data)

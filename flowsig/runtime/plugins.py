"""Runs a plugin: an executable that takes a line of JSON and answers with one."""

import asyncio
import contextlib
import logging
import os
import signal
from pathlib import Path

import msgspec

from flowsig.runtime.errors import StartError

MAX_REPLY_BYTES = 16 << 20
MAX_AT_ONCE = 8

log = logging.getLogger(__name__)


class PluginError(Exception):
    """One request to a plugin failed. The next one gets a fresh process."""


class _Declaration(msgspec.Struct):
    persistent: bool = False


class _Process:
    def __init__(self, process: asyncio.subprocess.Process, name: str) -> None:
        assert process.stdin is not None and process.stdout is not None
        self.process, self.stdin, self.stdout = process, process.stdin, process.stdout
        self.last_error_line = ""
        self._listener = asyncio.ensure_future(self._log_stderr(name))

    async def _log_stderr(self, name: str) -> None:
        assert self.process.stderr is not None
        while data := await self.process.stderr.read(4096):
            for line in filter(None, data.decode(errors="replace").splitlines()):
                self.last_error_line = line[:200]
                log.info("%s: %s", name, line)

    async def ending(self) -> str:
        """Waits for the process to exit, and returns words that say how it did."""
        status = await self.process.wait()
        await asyncio.wait([self._listener], timeout=0.1)
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"{how}: {self.last_error_line}" if self.last_error_line else how

    def kill(self) -> None:
        """Kills the process with its children, which would otherwise keep the pipes open."""
        if self.process.returncode is None or not self._listener.done():
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.stdin.close()


class Plugin:
    """A plugin is started for each request, until a reply of its says `"persistent": true`.

    From then on it is started once, and its standard input stays open between requests.
    """

    def __init__(self, path: Path, timeout: float, config: Path | None) -> None:
        if not (path.is_file() and os.access(path, os.X_OK)):
            raise StartError(f"the plugin {path} is not a file that this user may execute")
        self._path, self._timeout = path, timeout
        self._environment = os.environ | {"SIGMGR_CONF": str(config)}
        self.is_persistent = False
        self._kept_process: _Process | None = None
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        self._lock = asyncio.Lock()

    async def call(self, request: bytes) -> bytes:
        """Returns the plugin's reply, a JSON object. Requests start in the order of the calls."""
        async with self._slots:
            if not self.is_persistent:
                return await self._attempt(request, keep=False)
            async with self._lock:
                return await self._attempt(request, keep=True)

    def close(self) -> None:
        if self._kept_process is not None:
            self._kept_process.kill()
            self._kept_process = None

    async def _attempt(self, request: bytes, *, keep: bool) -> bytes:
        process = self._kept_process if keep else None
        if process is None or process.process.returncode is not None:
            process = await self._start()
        if keep:
            self._kept_process = None
        try:
            async with asyncio.timeout(self._timeout):
                reply = await self._exchange(process, request, keep)
            self.is_persistent |= msgspec.json.decode(reply, type=_Declaration).persistent
        except TimeoutError:
            raise self._failure(f"did not answer within {self._timeout:g} s") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            shown = reply[:80].decode(errors="replace").strip()
            raise self._failure(f"printed no JSON object but {shown!r}") from None
        except ValueError:
            raise self._failure(f"printed more than {MAX_REPLY_BYTES} bytes") from None
        else:
            if keep:
                self._kept_process = process
            return reply
        finally:
            if process is not self._kept_process:
                process.kill()

    async def _exchange(self, process: _Process, request: bytes, keep: bool) -> bytes:
        with contextlib.suppress(OSError, RuntimeError):  # It may exit without reading.
            process.stdin.write(request + b"\n")
            if not keep:
                process.stdin.write_eof()
        if keep:
            reply = await process.stdout.readline()
            if reply:
                return reply
            raise self._failure(await process.ending())
        output = bytearray()
        while data := await process.stdout.read(1 << 16):
            output += data
            if len(output) > MAX_REPLY_BYTES:
                raise ValueError
        ending = await process.ending()
        # A refusal may well come with a status other than 0: the reply says more than that.
        if not output.strip():
            raise self._failure(f"printed nothing and {ending}")
        return bytes(output)

    async def _start(self) -> _Process:
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(
                self._path,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=self._environment,
                limit=MAX_REPLY_BYTES,
                start_new_session=True,
            )
        except OSError as error:
            raise self._failure(f"cannot be started: {error.strerror}") from None
        return _Process(process, self._path.name)

    def _failure(self, what: str) -> PluginError:
        return PluginError(f"the plugin {self._path.name} {what}")

"""The host's WireGuard keys, in a file that only root can read."""

import contextlib
import logging
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from flowsig.pipeline.errors import Refusal
from flowsig.runtime.settings import FlowstreamSection
from flowsig.runtime.sqlite_files import aside_name
from flowstream.wireguard import device

FORMAT = 1
KEPT_SECONDS = 60.0
"""How long a retired key is kept unused. A generation that names it may still be on its way."""

log = logging.getLogger(__name__)


class Key(msgspec.Struct, frozen=True):
    """One key pair, which serves the tunnels that end at one address."""

    address: str
    port: int
    public: str
    private: str
    made: float
    is_for_borders: bool = False
    """Another domain has it written down, so it is never retired for its age."""
    is_retired: bool = False

    def __repr__(self) -> str:
        return f"the key {self.public}"


class _Versioned(msgspec.Struct):
    version: int


class _File(_Versioned):
    keys: list[Key]


class Keyring:
    """Makes, retires and forgets keys. A key is on disk before anybody hears of it."""

    def __init__(self, path: Path | None, settings: FlowstreamSection) -> None:
        self._path, self._lifetime = path, settings.key_lifetime
        ports = (n for low, high in settings.wireguard_ports for n in range(low, high + 1))
        # A service that claimed a key's port would take WireGuard's packets.
        self.ports = [n for n in ports if not any(a <= n <= b for a, b in settings.claim_ports)]
        self._unused_since: dict[str, float] = {}
        self._error, self._is_damaged = "", False
        self._keys = {each.public: each for each in self._read()}

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys.values())

    def get(self, public: str) -> Key | None:
        return self._keys.get(public)

    def is_retired(self, key: Key) -> bool:
        is_old = not key.is_for_borders and time.time() > key.made + self._lifetime
        return key.is_retired or is_old

    def current(self, address: str, for_borders: bool, in_use: Collection[str]) -> Key:
        """Returns the address's key that is not retired, and makes one if there is none."""
        for key in self._of_kind(for_borders):
            if key.address == address and not self.is_retired(key):
                return key
        port = self._free_port(in_use)
        private, public = device.new_key_pair()
        key = Key(address, port, public, private, time.time(), for_borders)
        self._write([*(each for each in self if each.port != port), key])
        return key

    def retire(self, addresses: Collection[str], for_borders: bool) -> None:
        """Retires the keys of one kind, at these addresses or else at all."""
        due = [e for e in self._of_kind(for_borders) if e.address in addresses or not addresses]
        if due:
            self._write(
                [msgspec.structs.replace(e, is_retired=True) if e in due else e for e in self]
            )

    def forget_retired(self, in_use: Collection[str]) -> None:
        now = time.monotonic()
        unused = (e.public for e in self if self.is_retired(e) and e.public not in in_use)
        self._unused_since = {each: self._unused_since.get(each, now) for each in unused}
        if due := [key for key, since in self._unused_since.items() if now > since + KEPT_SECONDS]:
            self._unused_since.clear()
            with contextlib.suppress(Refusal):
                self._write([each for each in self if each.public not in due])

    def _of_kind(self, for_borders: bool) -> list[Key]:
        return [each for each in self if each.is_for_borders == for_borders]

    def _free_port(self, in_use: Collection[str]) -> int:
        """Finds a port that no key has, or else that of the oldest key that can be done without."""
        taken = {each.port for each in self}
        spare = (
            each.port
            for each in sorted(self, key=lambda each: (not self.is_retired(each), each.made))
            if each.public not in in_use and (each.is_retired or not each.is_for_borders)
        )
        for port in (*(each for each in self.ports if each not in taken), *spare):
            if port in self.ports and device.is_free(port):
                return port
        raise Refusal(
            "a new WireGuard key needs one of wireguard-ports in [flowstream] that is free, "
            "and is not among claim-ports"
        )

    def _read(self) -> list[Key]:
        path = self._path
        if path is None:
            return []
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                data = file.read()
            if (version := msgspec.json.decode(data, type=_Versioned).version) == FORMAT:
                return msgspec.json.decode(data, type=_File).keys
            self._error = f"{path} has format {version}, which this release does not know"
        except FileNotFoundError:
            return []
        except OSError as error:
            self._error = f"cannot read {path}: {error.strerror}"
        except (msgspec.DecodeError, UnicodeError):
            self._is_damaged = True
            log.error("%s is damaged; it will be put aside, and new keys are made", path)
            return []
        log.error("%s", self._error)
        return []

    def _write(self, keys: list[Key]) -> None:
        path = self._path
        if path is None or self._error:
            raise Refusal(self._error or "flowstream has no folder for keys")
        draft = path.with_name(f".{path.name}")
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(msgspec.json.encode(_File(FORMAT, keys)))
                file.flush()
                os.fsync(file.fileno())
            if self._is_damaged and path.exists():
                path.rename(aside_name(path, "damaged"))
            draft.replace(path)
            self._is_damaged = False
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise Refusal(f"cannot write {path}: {error.strerror}") from None
        self._keys = {each.public: each for each in keys}

"""Keeps the host from forwarding a service's traffic where no dispatcher would take it.

Two tables of nftables do that, and need no daemon. STORED is for the services that are not loaded,
as after a boot. LOADED is for the others, on a device that has no dispatcher yet: a NIC that was
made again, or a new macvlan. It spares all other devices, so it does no harm if it is behind.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from flowsig.nslp.platform_api import Awaited
from flowsig.pattern import Box
from flowsig.pipeline.traffic_match import traffic_match_of
from flowstream.dataplane import DataPlane
from flowstream.host import nftables, tunnel_device
from flowstream.host.network import SHARING_KINDS, Network
from flowstream.host.nftables import NftError

STORED, LOADED = "flowsig-stored", "flowsig-loaded"

_MIN_PAUSE = 0.4
_PAUSE_A_SECOND_OF_WORK = 20

log = logging.getLogger(__name__)


def guard_stored(awaited: Iterable[Awaited], protects: bool = False) -> None:
    """Writes STORED, for the services that are not loaded yet. Raises NftError."""
    dropped: defaultdict[str, set[Box]] = defaultdict(set)
    for each in awaited:
        dropped[each.nic].update(traffic_match_of(each.filters, each.is_return, False).boxes)
    if dropped or protects:
        nftables.Loading(nftables.script(STORED, dropped, protects)).wait()
    else:
        nftables.remove(STORED)


def remove_tables() -> None:
    for name in (STORED, LOADED):
        nftables.remove(name)


def host_forwards(network: Network) -> bool:
    others = (each for each in network.links.values() if each.name != tunnel_device.DEVICE)
    return any(each.forwards for each in others)


class Guard:
    """Keeps both tables up to date. It runs `nft` in the background, so no set-up waits for it."""

    def __init__(self, network: Network, protected: Collection[str]) -> None:
        self._network, self._protected = network, protected
        self._awaited: tuple[Awaited, ...] = ()
        self._loading: nftables.Loading | None = None
        self._written: bytes | None = None
        self._is_behind = True
        self._due = 0.0
        self._error = ""

    def note_change(self) -> None:
        self._is_behind = True

    def await_only(self, awaited: tuple[Awaited, ...], plane: DataPlane) -> None:
        """Leaves just these in STORED. LOADED is written first, as it takes over the others."""
        if nftables.exists(STORED):
            self.settle(plane)
        self._awaited = awaited
        guard_stored(awaited)

    def mend(self) -> None:
        """Writes the tables again if `nft flush ruleset` has taken them away."""
        if self._written and self._loading is None and not nftables.exists(LOADED):
            self._written, self._is_behind = None, True
        if self._awaited and not self._error and not nftables.exists(STORED):
            try:
                guard_stored(self._awaited)
            except (NftError, OSError) as error:
                self._fail(error)

    def follow(self, plane: DataPlane) -> None:
        """Starts to write LOADED, if that is due."""
        if self._loading is not None and self._loading.is_done:
            self._finish()
        if self._is_behind and self._loading is None and time.monotonic() >= self._due:
            self._start(plane)

    def settle(self, plane: DataPlane) -> None:
        """Returns when LOADED is up to date."""
        self._finish()
        if self._is_behind:
            self._start(plane)
            self._finish()

    def _start(self, plane: DataPlane) -> None:
        self._is_behind, started = False, time.monotonic()
        text = self._script(plane)
        try:
            if text != self._written and (text or nftables.exists(LOADED)):
                self._loading = nftables.Loading(text or nftables.script(LOADED, {}))
            self._written = text
        except (NftError, OSError) as error:
            self._fail(error)
        if text:
            now = time.monotonic()
            self._due = now + max(_MIN_PAUSE, (now - started) * _PAUSE_A_SECOND_OF_WORK)

    def _finish(self) -> None:
        loading, self._loading = self._loading, None
        try:
            if loading is not None:
                loading.wait()
                self._error = ""
        except NftError as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if str(error) != self._error:
            log.error("the host may forward a service's traffic unjudged: %s", error)
        self._error, self._written = str(error), None

    def _script(self, plane: DataPlane) -> bytes:
        """Returns the script for LOADED, which is empty if there is nothing to guard."""
        links = self._network.links
        if not host_forwards(self._network):
            return b""
        dropped: defaultdict[str, set[Box]] = defaultdict(set)
        for share in plane.shares:
            for interface, matches in zip(share.plan.interfaces, share.matches, strict=True):
                for match in matches.values() if share.is_active else ():
                    dropped[interface.nic].update(match.boxes)
        if not (dropped or self._protected):
            return b""
        for link, lowers in self._network.uppers:
            # Its transit traffic stays on the NIC below.
            if link.kind == "ipvlan" and lowers and link.name in dropped:
                dropped[lowers[0].name] |= dropped[link.name]
        named = filter(None, map(links.get, dropped))
        exempt = {link.index for link in named if plane.nics.is_watched(link)}
        for link, lowers in self._network.uppers:
            is_concerned = any(each.name in dropped for each in (link, *lowers))
            if not is_concerned or (link.kind in SHARING_KINDS and plane.nics.is_watched(link)):
                exempt.add(link.index)
        return nftables.script(LOADED, dropped, bool(self._protected), exempt)

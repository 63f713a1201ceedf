"""Keeps a WireGuard device and a peer in place for each encrypted tunnel."""

import logging
import random
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import NamedTuple

from flowsig.fpr.protection import is_public_key
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.uni import NO_BORDER_KEY, KeyInfo
from flowsig.pipeline.errors import Refusal
from flowstream.host.network import UP, Carrier, Network
from flowstream.wireguard import device
from flowstream.wireguard.device import Remote
from flowstream.wireguard.keys import Key, Keyring

_FIRST_RETRY, _WIREGUARD_RETRY = 0.1, 5.0
"""A handshake is lost if the peer is not ready, or if both ends begin one at once. WireGuard tries
again after five seconds. Until then we do, by adding the peer anew after ever longer pauses."""
_SESSION_SECONDS = 180.0
"""WireGuard uses no session for longer. With keepalives, it makes the next one in time."""
_CHECK_SECONDS = 2.0

log = logging.getLogger(__name__)


class EncryptedTunnel(NamedTuple):
    """What one tunnel needs of WireGuard."""

    address: str
    own_key: str
    peer_key: str
    remote: Remote
    is_border: bool

    @property
    def carrier(self) -> Carrier:
        ends = map(device.inner_address, (self.own_key, self.peer_key))
        return Carrier(device.name_of(self.own_key), *ends)


def encrypted(tunnel: api.Tunnel, address: str) -> EncryptedTunnel | None:
    """Describes a tunnel from this address, or returns None if it is not encrypted."""
    keys = tunnel.encryption
    if keys is None:
        return None
    if not (is_public_key(keys.own_key) and is_public_key(keys.peer_key)):
        raise Refusal(f"the tunnel at {tunnel.interface} lacks a WireGuard key")
    if keys.own_key == keys.peer_key or not 0 < keys.peer_port < 65536:
        raise Refusal(f"the tunnel at {tunnel.interface} needs its peer's own key and port")
    remote = Remote(str(ip_address(tunnel.peer)), keys.peer_port)
    return EncryptedTunnel(address, keys.own_key, keys.peer_key, remote, tunnel.is_border)


@dataclass(slots=True)
class _Peer:
    """A peer of one device. It is shared by all tunnels between the same two keys."""

    users: dict[int, tuple[ServiceKey, Remote]] = field(default_factory=dict)
    """By the number of each share. The last says where the peer is."""
    remote: Remote | None = None
    """What the device has been told."""
    handshake: int = 0
    since: float = field(default_factory=time.monotonic)
    """When `handshake` was last seen to change."""
    retry_at: float = 0.0
    pause: float = _FIRST_RETRY

    @property
    def wanted(self) -> Remote:
        return next(reversed(self.users.values()))[1]

    @property
    def has_session(self) -> bool:
        return bool(self.handshake) and time.monotonic() < self.since + _SESSION_SECONDS


@dataclass(slots=True)
class _Device:
    key: str
    is_for_borders: bool
    peers: dict[str, _Peer] = field(default_factory=dict)
    index: int = 0
    error: str = ""
    check_at: float = 0.0

    @property
    def name(self) -> str:
        return device.name_of(self.key)


class Carriers:
    """The WireGuard devices that the shares need. A device lasts for as long as a share uses it."""

    def __init__(self, network: Network, keyring: Keyring) -> None:
        self._network, self._keyring = network, keyring
        self._devices: dict[str, _Device] = {}
        self._tunnels: dict[int, Collection[EncryptedTunnel]] = {}
        self._is_whole = False
        """All pinned shares are known, so a device or a peer that none of them uses may go."""

    def take(
        self,
        holder: int,
        service: ServiceKey,
        tunnels: Collection[EncryptedTunnel],
        *,
        is_new: bool,
    ) -> None:
        """Puts a share's devices and peers in place. Only a new share is refused if that fails."""
        if not tunnels:
            return
        self._tunnels[holder] = tunnels
        for tunnel in tunnels:
            if is_new:
                self.check(service, tunnel)
            own = self._devices.setdefault(
                tunnel.own_key, _Device(tunnel.own_key, tunnel.is_border)
            )
            peer = own.peers.setdefault(tunnel.peer_key, _Peer())
            peer.users[holder] = service, tunnel.remote
            # Thousands of adopted shares must not each try a device that has just failed.
            if (own.error and is_new) or (not own.error and peer.remote != peer.wanted):
                self._converge(own)
            if own.error and is_new:
                raise Refusal(own.error)

    def release(self, holder: int) -> None:
        for tunnel in self._tunnels.pop(holder, ()):
            own = self._devices.get(tunnel.own_key)
            peer = own.peers.get(tunnel.peer_key) if own else None
            if own is None or peer is None or peer.users.pop(holder, None) is None:
                continue
            if not peer.users:
                del own.peers[tunnel.peer_key]
            if not own.peers:
                del self._devices[own.key]
                if (link := self._network.links.get(own.name)) and device.is_ours(link):
                    device.remove(self._network, link)
            elif not peer.users or peer.remote != peer.wanted:
                self._converge(own)

    def finish_adopting(self) -> None:
        """Deletes the devices that a crash has left without a share."""
        self._is_whole = True
        used = {each.name for each in self._devices.values()}
        for link in list(filter(device.is_ours, self._network.links.values())):
            if link.name not in used:
                device.remove(self._network, link)

    def follow_host(self) -> None:
        """Brings back each device that has gone, as it does when its wireguard-go ends."""
        for own in self._devices.values():
            link = self._network.links.get(own.name)
            is_in_place = link is not None and link.index == own.index and link.flags & UP
            if not is_in_place and not own.error:
                log.warning("the WireGuard device %s is gone or down, and is restored", own.name)
                self._converge(own)

    def faults(self) -> dict[int, str]:
        """Checks the devices that are due, and returns why shares do not work, by their number."""
        self._keyring.forget_retired(self._devices)
        now, causes = time.monotonic(), dict[int, str]()
        for own in self._devices.values():
            if now >= own.check_at:
                self._converge(own)
            for peer in own.peers.values():
                is_late = not peer.has_session and now > peer.since + _WIREGUARD_RETRY
                if cause := own.error or (self._silence(own, peer) if is_late else ""):
                    causes |= dict.fromkeys(peer.users, cause)
        return causes

    def awaited(self, holder: int) -> str:
        """Says which handshake a share still waits for. A border's other end may come later."""
        for tunnel in self._tunnels.get(holder, ()):
            own = self._devices[tunnel.own_key]
            peer = own.peers[tunnel.peer_key]
            if not tunnel.is_border and not peer.has_session:
                self._converge(own)
                if not peer.has_session:
                    return own.error or self._silence(own, peer)
        return ""

    def implementation(self, holder: int) -> str:
        """Says which WireGuard a share uses, if any."""
        names = (each.carrier.device for each in self._tunnels.get(holder, ()))
        kinds = (link.kind for name in names if (link := self._network.links.get(name)))
        return " and ".join(sorted({device.IMPLEMENTATIONS.get(each, each) for each in kinds}))

    def answer(self, request: api.Keys) -> tuple[KeyInfo, ...]:
        """Renews, makes and lists keys."""
        links = self._network.links.values()
        addresses = [ip_address(each) for each in request.addresses]
        if foreign := [
            each for each in addresses if all(each not in link.addresses for link in links)
        ]:
            raise Refusal(f"the address {foreign[0]} is on none of its NICs")
        wanted, keyring = [str(each) for each in addresses], self._keyring
        if request.renews:
            keyring.retire(wanted, request.for_borders)
        keys: list[Key] = []
        for address in wanted:
            in_use = {*self._devices, *(each.public for each in keys)}
            keys.append(keyring.current(address, request.for_borders, in_use))
        return tuple(self._described(keys or keyring))

    def _described(self, keys: Collection[Key] | Keyring) -> Iterator[KeyInfo]:
        for key in keys:
            own = self._devices.get(key.public)
            count = sum(len(each.users) for each in own.peers.values()) if own else 0
            is_retired = self._keyring.is_retired(key)
            yield KeyInfo(key.address, key.public, key.port, key.is_for_borders, is_retired, count)

    def check(self, service: ServiceKey, tunnel: EncryptedTunnel) -> None:
        """Raises Refusal if a new tunnel's keys do not fit those that are here."""
        key, own = self._keyring.get(tunnel.own_key), self._devices.get(tunnel.own_key)
        if key is None and own is None:
            raise Refusal(_unknown(tunnel.own_key, tunnel.is_border))
        if key and (key.address, key.is_for_borders) != (tunnel.address, tunnel.is_border):
            kind = "borders" if key.is_for_borders else "tunnels within the domain"
            raise Refusal(f"the WireGuard key {key.public} is for {kind} at {key.address}")
        # Else one border could draw another's packets away, or have them encrypted for itself.
        for other, peer in own.peers.items() if own else ():
            if other == tunnel.peer_key:
                rivals = (e != service and at != tunnel.remote for e, at in peer.users.values())
                if any(rivals):
                    raise Refusal(f"another service has the peer's key {other} at {peer.wanted}")
            elif device.inner_address(other) == tunnel.carrier.peer:
                raise Refusal(f"the peer's key {tunnel.peer_key} begins like {other}; renew one")

    def _silence(self, own: _Device, peer: _Peer) -> str:
        key = self._keyring.get(own.key)
        here = f" and UDP port {key.port} here" if key else ""
        return f"WireGuard has no handshake between {peer.wanted}{here}"

    def _converge(self, own: _Device) -> None:
        """Makes a device as it should be, and notes its handshakes. A failure becomes its error."""
        try:
            self._follow_peers(own, self._configured(own))
            own.error = ""
        except (Refusal, OSError) as error:
            cause = str(error) if isinstance(error, Refusal) else f"{own.name}: {error.strerror}"
            if cause != own.error:
                log.error("%s", cause)
            own.error = cause
        waiting = (e.retry_at for e in own.peers.values() if e.retry_at and not own.error)
        own.check_at = min([time.monotonic() + _CHECK_SECONDS, *waiting])

    def _configured(self, own: _Device) -> device.Status:
        network, key = self._network, self._keyring.get(own.key)
        link = network.links.get(own.name)
        if link is None:
            if key is None:
                raise Refusal(_unknown(own.key, own.is_for_borders))
            link = device.make(network, own.name, key.port)
        if not device.is_ours(link):
            raise Refusal(f"Flowsig needs the device name {own.name}, which another device has")
        try:
            status = device.status(own.name)
        except Refusal:
            if link.kind == "tun" and own.error and key:
                # Its wireguard-go has failed to answer twice. The next try starts another.
                device.remove(network, link)
            raise
        if key and (status.public_key, status.port) != (key.public, key.port):
            device.set_key(own.name, key.private, key.port)
        if link.index != own.index or not link.flags & UP:
            device.bring_up(network, link)
            own.index = link.index
        return status

    def _follow_peers(self, own: _Device, status: device.Status) -> None:
        now = time.monotonic()
        for stray in status.handshakes.keys() - own.peers.keys() if self._is_whole else ():
            device.remove_peer(own.name, stray)
        for key, peer in own.peers.items():
            handshake = status.handshakes.get(key, 0)
            if handshake != peer.handshake:
                peer.handshake, peer.since = handshake, now
            if handshake:
                peer.retry_at = 0.0
            elif key not in status.handshakes or peer.remote != peer.wanted:
                peer.remote, peer.pause = None, _FIRST_RETRY
            elif 0 < peer.retry_at <= now:
                device.remove_peer(own.name, key)
                peer.remote, peer.pause = None, peer.pause * 1.5
            if peer.remote != peer.wanted:
                device.add_peer(own.name, key, peer.wanted)
                peer.remote = peer.wanted
                is_early = not handshake and peer.pause < _WIREGUARD_RETRY
                peer.retry_at = (time.monotonic() + peer.pause * random.uniform(1, 2)) * is_early


def _unknown(key: str, is_for_borders: bool) -> str:
    return f"{NO_BORDER_KEY if is_for_borders else 'this host does not have the key'} {key}"

"""Which of a route's tunnels are sealed or encrypted, and how a border's secret is kept hidden."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from flowsig.fpr import standby
from flowsig.fpr.errors import InvalidFpr
from flowsig.nslp.model import Action, ActionKind, Fpr, Fpro
from flowsig.nslp.uni import Protection, TunnelInfo
from flowsig.text import quoted

OPEN = "open"
"""Is written in place of the secret of a border that is to have none."""
HIDDEN = "hidden:"
"""Begins a secret's fingerprint, which stands for the secret wherever a route is shown."""

_SECRET = re.compile("[0-9a-f]{16}")
_FINGERPRINT = re.compile(f"{HIDDEN}[0-9a-f]{{8}}")
_PUBLIC_KEY = re.compile("[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=")


class End(NamedTuple):
    """A platform, and the address at which one of its tunnels ends."""

    platform: str
    address: str


def is_public_key(text: str) -> bool:
    """Whether this is a WireGuard key as `wg` writes it: 32 bytes in base64."""
    return bool(_PUBLIC_KEY.fullmatch(text))


def check_border(action: Action) -> None:
    """Raises InvalidFpr if a border's secret or keys are ill-formed. It never quotes the secret."""
    secret, keys = action.secret, (action.own_key, action.peer_key)
    is_secret = _SECRET.fullmatch(secret) and secret.strip("0")
    if secret and (action.is_open or not (is_secret or _FINGERPRINT.fullmatch(secret))):
        raise InvalidFpr(
            f"the secret must be 16 random hexadecimal digits (`openssl rand -hex 8`), or {OPEN}"
        )
    if not any((*keys, action.peer_port)):
        return
    if not (all(keys) and 0 < action.peer_port < 65536 and secret):
        raise InvalidFpr("an encrypted border needs a secret, both ends' keys and the peer's port")
    if not all(map(is_public_key, keys)) or action.own_key == action.peer_key:
        raise InvalidFpr("it needs two different public keys, as `border-key` prints them")


def borders(fpr: Fpr) -> Iterator[tuple[Fpro, Action]]:
    """Yields each border of the route and of its standbys."""
    for fpro in fpr.all_fpros:
        for action in fpro.actions_of(ActionKind.TUN_BORDER):
            yield fpro, action


def check_encryption(fpr: Fpr) -> None:
    """Raises InvalidFpr if a route that is to be encrypted has a border in the clear."""
    for _, border in borders(fpr):
        if fpr.encrypt and not border.own_key:
            raise InvalidFpr(f"encrypt needs the keys of the border {quoted(border.name)}")


def is_encrypted(fpr: Fpr, downstream: Action) -> bool:
    """Whether the tunnel that begins with this action goes through WireGuard."""
    return fpr.encrypt or downstream.encrypt


def encrypted_ends(fpr: Fpr) -> list[End]:
    """Lists the ends of the encrypted tunnels between platforms, replicas too. Each needs a key."""
    ends = []
    for near, far in (pair for each in standby.variants(fpr) for pair in pairwise(each.fpros)):
        for action in near.actions_of(ActionKind.TUN_DOWNSTREAM):
            if is_encrypted(fpr, action):
                ends.append(End(near.platform.name, near.interface(action.interface).address))
                ends.append(End(far.platform.name, far.interface(action.other_interface).address))
    return list(dict.fromkeys(ends))


def described(fpr: Fpr, why_open: str, wireguards: Mapping[str, str]) -> Iterator[TunnelInfo]:
    """Says how each tunnel is protected. Without `why_open`, those within the route are sealed.

    `wireguards` has the WireGuard that each platform uses, as far as that is known.
    """

    def encrypted(*ends: Fpro) -> tuple[Protection, str]:
        known = {e.platform.name: used for e in ends if (used := wireguards.get(e.platform.name))}
        if len(known) == len(ends) and len(kinds := set(known.values())) == 1:
            return Protection.ENCRYPTED, kinds.pop()
        return Protection.ENCRYPTED, ", ".join(f"{used} on {name}" for name, used in known.items())

    for position, fpro in enumerate(fpr.fpros):
        for action in fpro.actions:
            if action.kind is ActionKind.TUN_DOWNSTREAM:
                far = fpr.fpros[position + 1]
                peer, cause = far.platform.name, why_open
                state = encrypted(fpro, far) if is_encrypted(fpr, action) else None
            elif action.kind is ActionKind.TUN_BORDER:
                peer, cause = action.address, "" if action.secret else "the border has no secret"
                state = encrypted(fpro) if action.own_key else None
            else:
                continue
            state = state or (Protection.OPEN if cause else Protection.SEALED, cause)
            yield TunnelInfo(fpro.platform.name, action.interface, peer, *state)


def unstated_border(fpr: Fpr, current: Fpr | None) -> str:
    """Says why a border is refused that is new, has no secret, and does not say that it is open."""

    def unstated(route: Fpr) -> dict[tuple[str, int], Action]:
        return {
            (border.address, border.tunnel_id): border
            for fpro, border in borders(route)
            if not (border.secret or border.is_open or _is_brokers(fpro, border))
        }

    stored = unstated(current) if current else {}
    for place, border in unstated(fpr).items():
        if place not in stored:
            return (
                f"the border {quoted(border.name)} needs a secret that the other domain has too "
                f"(`openssl rand -hex 8`), or the word {OPEN} in its place"
            )
    return ""


def _is_brokers(fpro: Fpro, border: Action) -> bool:
    """Whether it is named as brokers name theirs. They have their own rule for open borders."""
    names = (f"border-{fpro.platform.name}:{side}" for side in ("ingress", "egress"))
    return border.name in names


def fingerprint(secret: str) -> str:
    """Returns what is shown for a secret. It is too short to test guesses against."""
    if not secret or secret.startswith(HIDDEN):
        return secret
    return HIDDEN + hashlib.sha256(secret.encode()).hexdigest()[:8]


def hidden(fpr: Fpr) -> Fpr:
    """Returns the route with a fingerprint in place of each border's secret."""
    return _with_secrets(fpr, lambda border: fingerprint(border.secret))


def revealed(fpr: Fpr, source: Fpr | None) -> Fpr:
    """Puts back the secrets that `source` has, so that a route can be sent as it was shown."""
    known = {fingerprint(e.secret): e.secret for _, e in borders(source)} if source else {}
    return _with_secrets(fpr, lambda border: known.get(border.secret, border.secret))


def unknown_secret(fpr: Fpr, current: Fpr | None) -> str:
    """Says why a route is refused that has the fingerprint of a secret that `current` lacks."""
    known = {fingerprint(each.secret) for _, each in borders(current)} if current else ()
    for _, border in borders(fpr):
        if border.secret.startswith(HIDDEN) and border.secret not in known:
            return (
                f"the border {quoted(border.name)} has only the fingerprint of a secret, "
                "and the running service has no such secret; write the secret itself"
            )
    return ""


def _with_secrets(fpr: Fpr, secret_of: Callable[[Action], str]) -> Fpr:
    if not any(border.secret for _, border in borders(fpr)):
        return fpr
    return _with_actions(fpr, lambda e: replace(e, secret=secret_of(e)) if e.secret else e)


def encrypted_at(fpr: Fpr, egresses: Collection[str]) -> Fpr:
    """Returns the route with the tunnels from these egresses marked for encryption."""

    def marked(action: Action) -> Action:
        is_meant = action.kind is ActionKind.TUN_DOWNSTREAM and action.interface in egresses
        return replace(action, encrypt=True) if is_meant else action

    return _with_actions(fpr, marked) if egresses else fpr


def check_encrypted_at(fpr: Fpr, egress: str) -> None:
    """Raises InvalidFpr unless what leaves by this egress is encrypted."""
    actions = (e for fpro in fpr.fpros for e in fpro.actions if e.interface == egress)
    if not any(each.encrypt or each.own_key for each in actions):
        raise InvalidFpr(f"to encrypt, {quoted(egress)} needs a tunnel, or a border with keys")


def protected_like(completed: Fpr, asked: Fpr) -> Fpr:
    """Gives a route that a helper has completed all the protection that was asked for."""
    stated = {border.name: border for _, border in borders(asked)}
    fpr = _with_actions(completed, lambda action: stated.get(action.name, action))
    egresses = {e.interface for fpro in asked.fpros for e in fpro.actions if e.encrypt}
    return replace(encrypted_at(fpr, egresses), encrypt=completed.encrypt or asked.encrypt)


def _with_actions(fpr: Fpr, change: Callable[[Action], Action]) -> Fpr:
    def changed(fpro: Fpro) -> Fpro:
        return replace(fpro, actions=tuple(map(change, fpro.actions)))

    standbys = (replace(each, fpro=changed(each.fpro)) for each in fpr.standbys)
    return replace(fpr, fpros=tuple(map(changed, fpr.fpros)), standbys=tuple(standbys))

"""How two providers agree on the secret and the keys of a border between them."""

import logging
import secrets
from typing import NamedTuple

from flowsig.fpr.actions import MAX_TUNNEL_ID
from flowsig.nslp import uni
from flowsig.nslp.platform_api import SECRET_SIZE
from flowsig.runtime.settings import PeerSection
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.booking.steps import words_of
from svcbrokerd.domain import Border, Infeasible, Solution
from svcbrokerd.providers.messages import Terms

_UNKNOWN_REQUEST = "does not know message type"

log = logging.getLogger(__name__)


class Side(NamedTuple):
    """One provider's end of a border that is to be made."""

    provider: str
    address: str
    terms: Terms | None
    """None from a broker of the first release."""


async def terms_of(
    domain: Bookings, solution: Solution, neighbour: PeerSection | None, *, at_exit: bool
) -> Terms:
    """Says what a part can do at one of its borders, with the key of the platform there."""
    route, registry = [each.platform for each in solution.part.route], domain.registry
    insists = neighbour is None or neighbour.encrypt

    async def ask(name: str, border: str = "") -> uni.Reply:
        if name not in registry.known:
            raise Infeasible("path", f"{name} has gone since the plan was made")
        reply = await domain.heads.send(registry.known[name], uni.KeysRequest(border=border))
        if not (reply.ok or reply.platform):
            raise Infeasible("platform", f"{name}: {reply.cause}")
        return reply

    # Every platform of the route must be able to read a border that has a secret.
    for name in filter(registry.outdated.__contains__, route):
        if _UNKNOWN_REQUEST in (await ask(name)).cause:
            log.warning("a border cannot be protected until %s is upgraded", name)
            return Terms(insists)
    end = (route[-1], solution.exit_address) if at_exit else (route[0], solution.entry_address)
    reply = await ask(*end)
    if reply.keys:
        return Terms(insists, True, reply.keys[0].key, reply.keys[0].port)
    log.warning("a border cannot be encrypted: %s", words_of(reply))
    return Terms(insists, seals=reply.cause != uni.CANNOT_ENCRYPT)


def agree(near: Side, far: Side, *, must_encrypt: bool, is_stored: bool) -> tuple[Border, Border]:
    """Returns the border as each of the two sides is to build it.

    It is encrypted unless neither side insists. Where a side is unable to, only a service that an
    earlier release has stored goes ahead, with as much protection as both can give.
    """
    ours, theirs = (each.terms or Terms(insists=False) for each in (near, far))
    number = 1 + secrets.randbelow(MAX_TUNNEL_ID)
    secret = secrets.token_hex(SECRET_SIZE) if ours.seals and theirs.seals else ""
    is_wanted = must_encrypt or ours.insists or theirs.insists
    if is_wanted and ours.key and theirs.key:
        return (
            Border(far.address, number, secret, ours.key, theirs.key, theirs.port),
            Border(near.address, number, secret, theirs.key, ours.key, ours.port),
        )
    if must_encrypt or (is_wanted and not is_stored):
        unable = far if ours.key else near
        cause = "its broker must be upgraded"
        if unable.terms is not None:
            cause = (
                "a platform there must be upgraded, or lacks WireGuard; its broker's log says which"
            )
        if not must_encrypt:
            cause += "; or both sides set encrypt = no in [peer]"
        between = f"the border between {near.provider} and {far.provider}"
        raise Infeasible("encryption", f"{unable.provider} cannot encrypt {between}: {cause}")
    return Border(far.address, number, secret), Border(near.address, number, secret)

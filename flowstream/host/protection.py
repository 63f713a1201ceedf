"""`protect`: the host forwards nothing that comes in by these NICs.

A service takes its traffic ahead of the host's routing, so a routing rule that drops all else is
enough. The kernel holds such a rule by the NIC's name: it needs no daemon, and is in force before
a NIC is made, or made again, where a hook would always come late.
"""

from collections.abc import Collection
from socket import AF_INET, AF_INET6

from flowstream.host import netlink as nl

_IIFNAME, _PRIORITY, _PROTOCOL = 3, 6, 21
_BLACKHOLE, _LOCAL_TABLE = 6, 255
_BY_KERNEL = b"\2"
"""systemd-networkd removes others' rules, but for these. The kernel itself makes no blackhole."""


def protect(netlink: nl.Netlink, nics: Collection[str]) -> None:
    """Makes just these NICs the protected ones."""
    present: set[tuple[int, int, str]] = set()
    own_traffic: dict[int, int] = {}
    for family in (AF_INET, AF_INET6):
        for message in netlink.dump(nl.GET_RULE, nl.RULE.pack(family, 0, 0, 0, 0, 0, 0)):
            stated, *_, table, action, _ = nl.RULE.unpack_from(message)
            found = nl.attributes(message, nl.RULE.size)
            priority = nl.number(found.get(_PRIORITY, b""))
            if stated != family:
                continue
            if action == _BLACKHOLE and found.get(_PROTOCOL) == _BY_KERNEL and _IIFNAME in found:
                present.add((family, priority, nl.text(found[_IIFNAME])))
            elif table == _LOCAL_TABLE and _IIFNAME not in found:
                own_traffic[family] = priority
    # A rule comes after the earlier ones of its priority: here, after that for the host's own.
    wanted = {(family, priority, nic) for family, priority in own_traffic.items() for nic in nics}
    for rule in wanted - present:
        _change(netlink, nl.NEW_RULE, nl.CREATE, *rule)
    for rule in present - wanted:
        _change(netlink, nl.DEL_RULE, 0, *rule)


def _change(netlink: nl.Netlink, kind: int, flags: int, family: int, at: int, nic: str) -> None:
    netlink.ask(
        kind,
        nl.RULE.pack(family, 0, 0, 0, 0, _BLACKHOLE, 0),
        nl.attribute(_IIFNAME, nic.encode(), b"\0"),
        nl.attribute(_PRIORITY, nl.u32(at)),
        nl.attribute(_PROTOCOL, _BY_KERNEL),
        flags=flags,
    )

"""Puts the sets that a share's chain reads into the kernel."""

import contextlib
import struct
from collections.abc import Collection, Iterator

from flowsig.bpf.maps import Map
from flowsig.compiler.ir.types import index_key
from flowsig.fpr.sets import check_sets, digest_of, misuse
from flowsig.pattern.members import Members
from flowsig.pipeline.errors import Refusal
from flowsig.pm.classify import sets
from flowsig.pm.classify.sets import HEADS, PAGES
from flowstream.maps.pm_tables import PmTables, name_for
from flowstream.shares.share import InstalledShare

_LAYOUT_VERSION = 1


def choose(share: InstalledShare, used: Collection[tuple[str, bool]]) -> dict[str, str]:
    """Leaves the share only the sets that it uses, and returns the names of their pins."""
    check_sets(share.sets)
    for name, as_ports in sorted(used):
        if cause := misuse(share.sets, name, as_ports):
            raise Refusal(cause)
    names = {name for name, _ in used}
    share.sets = tuple(each for each in share.sets if each.name in names)
    if not share.sets:
        return {}
    return {
        HEADS.name: name_for(HEADS, _LAYOUT_VERSION),
        PAGES.name: name_for(PAGES, _LAYOUT_VERSION, _digests(share)),
    }


def _digests(share: InstalledShare) -> tuple[str, ...]:
    return tuple(sorted({each.digest for each in share.sets if each.digest}))


@contextlib.contextmanager
def opened(pinned: PmTables, share: InstalledShare) -> Iterator[dict[str, Map]]:
    """Opens the share's two tables. It asks for the large parts only if no pin has them."""
    name, table, rows = share.own_tables[PAGES.name], PAGES, None
    if not (pinned.folder / name).exists():
        contents = [share.contents.get(each, b"") for each in _digests(share)]
        if tuple(map(digest_of, contents)) != _digests(share):
            raise Refusal("it lacks the contents of a set", "needs-sets")
        table, rows = sets.pages(list(map(Members.decode, contents)))
    with (
        pinned.opened(name, table, rows) as pages,
        pinned.opened(share.own_tables[HEADS.name], HEADS) as heads,
    ):
        yield {PAGES.name: pages, HEADS.name: heads}


def write(pinned: PmTables, share: InstalledShare) -> None:
    if not share.sets:
        return
    places = {digest: index_key(at) for at, digest in enumerate(_digests(share))}
    with opened(pinned, share) as maps:
        for each in share.sets:
            page = maps[PAGES.name].get(places[each.digest]) if each.digest else None
            row = sets.head(Members.decode(each.changes), page or b"")
            # A share that is adopted has its rows, and packets are reading them.
            if maps[HEADS.name].get(key := _key(share, each.name)) != row:
                maps[HEADS.name][key] = row
    share.contents = {}


def erase(pinned: PmTables, share: InstalledShare) -> None:
    if name := share.own_tables.get(HEADS.name):
        with pinned.opened(name, HEADS) as heads:
            for each in share.sets:
                heads.discard(_key(share, each.name))


def _key(share: InstalledShare, name: str) -> bytes:
    return struct.pack("Q", sets.head_key(name, share.number))

"""flowstream's metrics: the counters of shares and PMs, read from the kernel at each scrape."""

from collections.abc import Iterator
from itertools import islice

from flowsig.fpr.counters import of_share
from flowsig.runtime import metrics
from flowsig.runtime.metrics import Sample
from flowstream import inspection
from flowstream.controller import Controller
from flowstream.dataplane import DataPlane
from flowstream.maps import counters
from flowstream.programs import layout
from flowstream.shares.share import InstalledShare


def samples(controller: Controller, me: str, max_services: int) -> Iterator[Sample]:
    plane = controller.plane
    if plane is None:
        return
    by_key = plane.shares.by_key
    keys = list(islice(by_key, max_services))
    ownerless = counters.counters(plane.pins, layout.PLATFORM_SLOT, layout.PLATFORM_COUNTERS)
    yield from [
        metrics.SHARES.of(len(by_key), me),
        metrics.SHARES_LEFT_OUT.of(len(by_key) - len(keys), me),
        *(metrics.PLATFORM_DROPS.of(count, me, cause) for cause, count in ownerless.items()),
    ]
    for key in keys:
        # A request may have come since the last sample, so a share is read at one go.
        if controller.plane is plane and by_key.get(key):
            share = max(by_key[key].values(), key=lambda each: (each.is_active, each.stamp))
            yield from list(_of_share(plane, share, me))


def _of_share(plane: DataPlane, share: InstalledShare, me: str) -> Iterator[Sample]:
    key = share.key
    whose = me, key.head, key.tenant, key.service, key.flow
    if share.stages:
        yield metrics.SHARE_CARRYING.of(int(me in plane.shares.links.carrying(share)), *whose)
    types = {each.pm.name: each.pm.type for each in share.plan.modules}
    for each in of_share(me, types, inspection.counters_of(plane, share).items()):
        if not each.pm:
            for dispatch in ("forwarded", "returned"):
                yield metrics.SHARE_SENT.of(each.others[dispatch], *whose, dispatch)
            yield from (metrics.SHARE_DROPS.of(n, *whose, cause) for cause, n in each.drops.items())
            continue
        pm = *whose, each.pm, each.type
        yield metrics.PM_PASSED.of(each.passed, *pm)
        yield from (metrics.PM_DROPS.of(n, *pm, cause) for cause, n in each.drops.items())
        yield from (metrics.PM_OTHERS.of(n, *pm, event) for event, n in each.others.items())

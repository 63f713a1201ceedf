"""The broker's metrics. They come from its memory: a scrape does not load the store."""

from collections.abc import Iterator

from flowsig.runtime import metrics
from svcbrokerd.api.requests import RequestHandler
from svcbrokerd.observing.registry import Registry


def samples(provider: str, registry: Registry, handler: RequestHandler) -> Iterator[metrics.Sample]:
    for name, each in list(registry.known.items()):
        yield metrics.BROKER_PLATFORM_UP.of(name not in registry.lost, provider, name)
        yield metrics.BROKER_LOAD.of(each.load / each.capacity, provider, name)
    for (kind, outcome), count in list(handler.answered.items()):
        yield metrics.BROKER_REQUESTS.of(count, provider, kind.__name__.lower(), outcome)

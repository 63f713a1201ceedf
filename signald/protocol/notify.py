"""Notify: travels a service's route, runs each platform's plugin, and brings the answers back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from flowsig.nslp.model import Generation, Platform
from flowsig.nslp.nni import Notified, Notify
from flowsig.nslp.uni import Remark
from signald.protocol.prepare import MAX_WAIT

if TYPE_CHECKING:
    from signald.protocol.node import Node


def originate(
    node: Node, generation: Generation, text: str, wait: float, done: Callable[[Notified], None]
) -> None:
    """From the head it goes down the route; from any other platform, up."""
    upstream = generation.key.head != node.me.name
    notify = Notify(0, generation.key, node.me.name, int(wait * 1000), upstream, text)
    _relay(node, generation, notify, done)


def alarm(node: Node, generation: Generation, fault: str) -> None:
    """Tells the plugins from here to the head that a share has failed, or works again."""
    text = f"degraded: {fault}" if fault else "active"
    notify = Notify(0, generation.key, node.me.name, int(MAX_WAIT * 1000), True, text)
    _relay(node, generation, notify, lambda _: None)


def receive(node: Node, sender: Platform, notify: Notify) -> None:
    def answer(notified: Notified) -> None:
        node.world.send(sender, notified)

    service = node.services.get(notify.key)
    # The head's decision may still be on its way here.
    for generation in reversed(service.record.generations if service else ()):
        source = _neighbour(node, generation, 1 if notify.upstream else -1)
        if source is not None and source.name == sender.name:
            assert service is not None
            _relay(node, service.record.current or generation, notify, answer)
            return
    answer(Notified(notify.id, platform=node.me.name, cause="it has no share of this service"))


def _neighbour(node: Node, generation: Generation, step: int) -> Platform | None:
    route = generation.fpr.platforms
    index = (generation.fpr.position(node.me.name) or 0) + step
    return route[index] if 0 <= index < len(route) else None


def _relay(
    node: Node, generation: Generation, notify: Notify, done: Callable[[Notified], None]
) -> None:
    following = _neighbour(node, generation, -1 if notify.upstream else 1)
    parts: list[Notified | None] = [None, None if following else Notified(0)]

    def take(index: int, part: Notified) -> None:
        parts[index] = part
        own, rest = parts
        if own is not None and rest is not None:
            failed = own if own.cause else rest
            done(Notified(notify.id, own.remarks + rest.remarks, failed.platform, failed.cause))

    def plugin_ran(answer: str, cause: str) -> None:
        me = node.me.name
        take(0, Notified(0, (), me, cause) if cause else Notified(0, (Remark(me, answer),)))

    def answered(result: Notified | str) -> None:
        assert following is not None
        take(1, Notified(0, (), following.name, result) if isinstance(result, str) else result)

    node.world.run_notify_plugin(notify, generation, plugin_ran)
    if following is not None:
        wait = min(notify.timeout_ms / 1000, MAX_WAIT)
        onward = int(1000 * wait * (1 - 1 / (2 * len(generation.fpr.fpros))))
        node.calls.ask(
            following,
            lambda number: replace(notify, id=number, timeout_ms=onward),
            Notified,
            wait,
            answered,
        )

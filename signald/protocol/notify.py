"""Carries a Notify along a route, runs each platform's plugin, and collects the answers."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from flowsig.nslp.model import Generation, Platform
from flowsig.nslp.nni import Notified, Notify
from flowsig.nslp.uni import Remark
from signald.protocol.core.environment import Environment
from signald.protocol.core.table import ServiceTable
from signald.protocol.peers import Peers
from signald.protocol.prepare import MAX_WAIT
from signald.protocol.rpc import RpcClient


class Notifier(Struct):
    """Starts Notifies, and relays those of other platforms."""

    _env: Environment
    _me: str
    _table: ServiceTable
    _rpc: RpcClient
    _peers: Peers

    def originate(
        self, generation: Generation, text: str, wait: float, done: Callable[[Notified], None]
    ) -> None:
        """Starts a Notify. From the head it goes down the route, and from any other platform up."""
        upstream = generation.position(self._me) != 0
        notify = Notify(0, generation.key, self._me, int(wait * 1000), upstream, text)
        self._relay(generation, notify, done)

    def alarm(self, generation: Generation, fault: str) -> None:
        """Tells the plugins from here to the head that a share has failed, or works again."""
        text = f"degraded: {fault}" if fault else "active"
        notify = Notify(0, generation.key, self._me, int(MAX_WAIT * 1000), True, text)
        self._relay(generation, notify, lambda _: None)

    def receive(self, sender: Platform, notify: Notify) -> None:
        """Relays a Notify if it comes from the right neighbour on the service's route."""

        def answer(notified: Notified) -> None:
            self._env.send(sender, notified)

        service = self._table.services.get(notify.key)
        # The head's decision may still be on its way here.
        for generation in reversed(service.record.generations if service else ()):
            source = (generation.position(self._me) or 0) + (1 if notify.upstream else -1)
            if generation.position(sender.name) == source:
                assert service is not None
                self._relay(service.record.current or generation, notify, answer)
                return
        answer(Notified(notify.id, platform=self._me, cause="it has no share of this service"))

    def _neighbour(self, generation: Generation, step: int) -> Platform | None:
        """Returns the first replica of the next stage that is not known to be down."""
        members, index = generation.members, (generation.position(self._me) or 0) + step
        return min(members[index], key=self._peers.is_down) if 0 <= index < len(members) else None

    def _relay(
        self, generation: Generation, notify: Notify, done: Callable[[Notified], None]
    ) -> None:
        """Runs the plugin and asks the next platform at the same time, then joins the answers."""
        following = self._neighbour(generation, -1 if notify.upstream else 1)
        parts: list[Notified | None] = [None, None if following else Notified(0)]

        def take(index: int, part: Notified) -> None:
            parts[index] = part
            own, rest = parts
            if own is not None and rest is not None:
                failed = own if own.cause else rest
                done(Notified(notify.id, own.remarks + rest.remarks, failed.platform, failed.cause))

        def plugin_ran(answer: str, cause: str) -> None:
            take(
                0,
                Notified(0, (), self._me, cause)
                if cause
                else Notified(0, (Remark(self._me, answer),)),
            )

        def answered(result: Notified | str) -> None:
            assert following is not None
            take(1, Notified(0, (), following.name, result) if isinstance(result, str) else result)

        self._env.run_notify_plugin(notify, generation, plugin_ran)
        if following is not None:
            wait = min(notify.timeout_ms / 1000, MAX_WAIT)
            onward = int(1000 * wait * (1 - 1 / (2 * len(generation.fpr.fpros))))
            self._rpc.ask(following, replace(notify, timeout_ms=onward), Notified, wait, answered)

"""What scripts and the command use to probe one destination."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from flowtrace import changes, inference, probes
from flowtrace.errors import BadInput
from flowtrace.flow import Flow, MarkedFlow
from flowtrace.packet import Packet
from flowtrace.probes import Probe
from flowtrace.results import Hop, Trace
from flowtrace.sockets import RawSockets, Route
from flowtrace.sweep import Sweep

_MAX_TIMEOUT = 3600
_DEFAULT_TTL = 64


class Observer:
    """Is told of all that a tracer does. Subclasses override what they need."""

    def packet(self, time_ns: int, packet: Packet) -> None:
        """Is called for each probe that is sent, and each reply."""

    def begin(self, source: str, destination: str, probe: str) -> None:
        """Is called before a trace's first probe."""

    def hop(self, hop: Hop) -> None:
        """Is called for each hop, in order."""

    def end(self, trace: Trace) -> None:
        """Is called with the finished trace."""


class Tracer:
    """Sends probes to one destination."""

    def __init__(
        self,
        host: str,
        *,
        version: int | None = None,
        interface: str | None = None,
        ttls: Iterable[int] = range(1, 31),
        timeout: float = 1.0,
        tries: int = 2,
    ) -> None:
        if not 0 < timeout <= _MAX_TIMEOUT:
            raise BadInput(f"the timeout must be above 0 and at most {_MAX_TIMEOUT} seconds")
        self._ttls, self._timeout, self._tries = _checked(ttls), timeout, tries
        self._route = Route(host, version, interface)
        self._held: set[int] = set()
        self.source, self.destination = self._route.source, self._route.destination
        self.observer = Observer()

    def trace(
        self,
        probe: str,
        callback: Callable[[Hop], object] | None = None,
        *,
        payload: bytes | None = None,
        ttls: Iterable[int] | None = None,
        infer: bool = False,
    ) -> Trace:
        """Probes each hop. Calls `callback` with each in order, and stops if that returns true."""
        parsed, hops = probes.parse(probe, payload), []
        wanted = self._ttls if ttls is None else _checked(ttls)
        with ExitStack() as stack:
            flow, sockets = self._opened(parsed, Flow, stack)
            self.observer.begin(self.source, self.destination, probe)
            for hop in Sweep(
                flow, sockets, wanted, self._timeout, self._tries, self.observer.packet
            ):
                hops.append(hop)
                self.observer.hop(hop)
                if callback and callback(hop):
                    break

            def ask(
                probe: Probe, ttls: Sequence[int], *, is_marked: bool = False, once: bool = False
            ) -> Iterable[Hop]:
                opened = self._opened(probe, MarkedFlow if is_marked else Flow, stack)
                opened[0].follow(flow)
                tries = 1 if once else self._tries
                return Sweep(*opened, ttls, self._timeout, tries, self.observer.packet)

            if infer and not flow.is_connection:
                inferred, tested = inference.by_probing(parsed, hops, ask)
            else:
                inferred, tested = inference.from_quotes(hops), 0
        findings = sorted([*changes.locate(hops), *inferred], key=lambda each: each.by)
        trace = Trace(self.source, self.destination, probe, tuple(hops), tuple(findings), tested)
        self.observer.end(trace)
        return trace

    def send(self, probe: str, *, payload: bytes | None = None, ttl: int = _DEFAULT_TTL) -> Packet:
        """Sends one packet, and waits for nothing."""
        with ExitStack() as stack:
            flow, sockets = self._opened(probes.parse(probe, payload), Flow, stack)
            packet = flow.make(*_checked([ttl]))
            self.observer.packet(sockets.send(packet.data), packet)
        return packet

    @contextmanager
    def hold(self) -> Iterator[int]:
        """Reserves a TCP port from which this host sends no reset, for a hand-made connection."""
        with self._route.port("tcp", is_mute=True) as port:
            self._held.add(port)
            try:
                yield port
            finally:
                self._held.remove(port)

    def _opened(self, probe: Probe, kind: type[Flow], stack: ExitStack) -> tuple[Flow, RawSockets]:
        if probe.needs_ip6 and self._route.version == 4:
            raise BadInput(f"the probe is IPv6, and {self.destination} is not")
        port = probe.header.get("src")
        if port is None:
            port = stack.enter_context(self._route.port(probe.layer))
        flow = kind(probe, self.source, self.destination, port, is_held=port in self._held)
        return flow, RawSockets(self._route, flow.protocol, port, stack)


def _checked(ttls: Iterable[int]) -> list[int]:
    found = set()
    for each in ttls:
        if not isinstance(each, int) or not 1 <= each <= 255:
            raise BadInput(f"a TTL must be from 1 to 255, not {each!r}")
        found.add(each)
    return sorted(found)

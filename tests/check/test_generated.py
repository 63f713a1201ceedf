"""On random chains, the kernel does what a check says. FLOWSIG_CHAINS=FIRST-LAST runs others."""

import os
from collections import Counter

import pytest

from flowsig.check.findings import Check, Demand, Expectation, Verdict
from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.packets.build import answer, with_checksums
from flowsig.check.packets.fields import fields_in, headers_of, values_of
from flowsig.check.packets.samples import matches
from flowsig.check.packets.text import changes, describe
from flowsig.check.properties import check
from flowsig.check.trace import Tracer
from flowsig.pattern import parse
from tests.check.chains import Chain
from tests.check.kernel import data_plane

FIRST, LAST = map(int, os.environ.get("FLOWSIG_CHAINS", "1-2").split("-"))
PACKETS = 40


@pytest.fixture(scope="module", params=[1, 3], ids=["one-platform", "three-platforms"])
def plane(request):
    with data_plane(request.param) as made:
        yield made


class Replay:
    """Sends traces through the kernel, which must do the same but for what is drawn by chance."""

    def __init__(self, plane, chain):
        plane.start(chain.generation, chain.prefixes)
        self._plane, self._chain, self._drawn = plane, chain, {}

    def send(self, trace):
        """What came out, as (edge, frame)."""
        ways = trace.delivered()
        came = self._plane.send(trace.edge.name, self._with_drawn(trace.frame), len(ways))
        story = f"{describe(trace.frame)} at {trace.edge.name} {trace.paths[0].end}"
        assert [edge for edge, _ in came] == [way.end.edge.name for way in ways], story
        for way, (_, frame) in zip(ways, came, strict=True):
            differing = {each.field for each in changes(way.frame, frame)}
            drawn = self._chain.by_chance
            assert differing <= drawn | ({"ack"} if "seq" in drawn else set()), story
            assert differing or frame[12:] == way.frame[12:], story
            assert (with_checksums(frame) == frame) == (with_checksums(way.frame) == way.frame)
            said, real = values_of(way.frame), values_of(frame)
            self._drawn[_flow(said, "dst", "src", "dport", "sport")] = said, real
        return came

    def _with_drawn(self, frame):
        """An answer goes to the port that the kernel drew, and acknowledges its number."""
        own = values_of(frame)
        said, real = self._drawn.get(_flow(own, "src", "dst", "sport", "dport"), ({}, {}))
        echoed = {"dport": "sport", "icmp-id": "icmp-id", "ack": "seq"}.items()
        moved = {name: real[other] - said[other] for name, other in echoed if other in said}
        return _with(frame, {name: (own[name] + by) % 2**32 for name, by in moved.items()})


def _with(frame, values):
    changed, at = bytearray(frame), headers_of(frame)
    for name, value in values.items():
        fields_in(at)[name].write(changed, at, value)
    return frame if changed == frame else with_checksums(bytes(changed))


def _flow(values, *names):
    return tuple(map(values.get, ("proto", "icmp-id", *names)))


def converse(replay, tracer, edge, frame):
    """The packet and the hosts' answers to it. Gives each that came out, and the traces."""
    came, traces = [], []
    while frame and len(traces) < (3 if "seq" in values_of(frame) else 2):
        traces.append(tracer.send(edge, frame))
        if not (out := replay.send(traces[-1])):
            break
        came.append(out[0])
        way = traces[-1].delivered()[0]
        edge, frame = way.end.edge, answer(way.frame)
        if frame and edge.is_ingress:
            own = values_of(traces[0].frame)
            frame = _with(frame, {name: own[name] for name in ("ttl", "dscp")})
    return came, traces


def is_kept(expectation, frame, came, has_length_rule):
    sent, got = values_of(frame), [values_of(each) for _, each in came]
    is_through = bool(came) and came[0][0] != "a-in"
    if expectation.demand is Demand.DENY:
        return not is_through
    if expectation.demand is Demand.KEEP:
        return not is_through or all(sent.get(n) == got[0].get(n) for n in expectation.fields)
    if expectation.demand is Demand.ALLOW:
        # A segment in the middle of a connection is allowed if it follows a SYN.
        return is_through or sent.get("flags", 2) != 2
    # A check sends bare SYNs, and a rule on lengths can tell others from those.
    if sent.get("flags") != 2 or (
        has_length_rule and len(frame) > headers_of(frame).transport_at + 20
    ):
        return True
    mirrored = _flow(sent, "dst", "src", "dport", "sport")
    return (
        len(got) == 3
        and _flow(got[1], "src", "dst", "sport", "dport") == mirrored
        and got[1]["ack"] == (sent["seq"] + 1) % 2**32
    )


def examine(plane, chain, tally):
    service = Service(chain.generation.fpr, origins=chain.origins, prefixes=chain.prefixes)
    network = network_of([service])
    expectations = list(chain.expectations())
    findings = check(network, expectations)
    for finding in findings:
        tally[finding.check.value, finding.verdict.value] += 1
        if finding.traces:
            replay = Replay(plane, chain)
            tally["replayed"] += len([replay.send(each) for each in finding.traces])
    verdicts = [each.verdict for each in findings if each.check is Check.EXPECT]
    holding = [e for e, v in zip(expectations, verdicts, strict=True) if v is Verdict.HOLDS]
    dead = {f.origin for f in findings if (f.check, f.verdict) == (Check.RULES, Verdict.VIOLATED)}
    connects = (Check.TCP, Verdict.HOLDS) in {(each.check, each.verdict) for each in findings}
    replay, tracer = Replay(plane, chain), Tracer()
    for frame in (chain.packet() for _ in range(PACKETS)):
        came, traces = converse(replay, tracer, network.ingresses[0], frame)
        tally["sent"] += len(traces)
        steps = [step for trace in traces for way in trace.paths for step in way.steps]
        met = [each for step in steps for each in step.decisions if each.text]
        assert not [each for each in met if each.origin in dead and "default" not in each.text]
        for each in holding + [Expectation(Demand.CONNECT, "all")] * (connects and bool(came)):
            if matches(parse(each.pattern), frame):
                assert is_kept(each, frame, came, "ip len" in str(chain)), (
                    f"{describe(frame)} breaks {each}"
                )
                tally["put to a test"] += 1


def test_the_kernel_does_what_a_check_says(plane):
    tally, platforms = Counter(), len(plane.rig.platforms)
    for seed in range(FIRST, LAST + 1):
        chain = Chain(f"{platforms} {seed}", platforms)
        try:
            examine(plane, chain, tally)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{chain}")
            raise
    print(sorted(tally.items(), key=str))
    assert min(tally["expect", "holds"], tally["expect", "violated"]) > LAST - FIRST
    assert min(tally["replayed"], tally["put to a test"]) > 2 * (LAST - FIRST)

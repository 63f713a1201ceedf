"""The head refuses what would not do as it says, and lets stored services go on."""

import socket

import pytest
from msgspec.structs import replace

from flowsig.nslp import uni
from flowsig.nslp.model import Action, ActionKind, Demand, Direction, Expected
from tests.end_to_end import first_format
from tests.end_to_end.domain import LONG, Domain, address_of, route, setup
from tests.end_to_end.probes import PATIENCE, connects
from tests.lab import CLIENT, SERVER, SERVER6

NO_TELNET = Expected(Demand.DENY, "tcp dst port 23")
OWN = address_of("edge", Direction.INGRESS)
# No packet that the checker tries gets through, but it cannot rule one out.
ALMOST_SHUT = ("Click", "FromDevice(in) -> RandomSample(0.000001) -> ToDevice(out)")
FORWARDING = "net.ipv4.conf.all.forwarding", "net.ipv6.conf.all.forwarding"


@pytest.fixture(scope="module")
def shared():
    with Domain(platforms=("edge",)) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    forward(shared, 0, 0)
    shared.clear()


def forward(lab, *switches):
    settings = (f"{name}={on}" for name, on in zip(FORWARDING, switches, strict=True))
    lab.exec("edge", "sysctl", "-w", *settings)


def alone(*pms, admits="", expect=(), actions=()):
    fpr = route(names=("edge",), pms={"edge": pms}, admits=admits)
    fpro = replace(fpr.fpros[0], actions=(*fpr.fpros[0].actions, *actions))
    return replace(fpr, fpros=(fpro,), expectations=tuple(expect))


def wall(rules):
    return "Firewall", rules


def svcmgrd(lab, *words, **options):
    return lab.exec("operator", "svcmgrd", *words, **options)


def test_a_deny_without_a_proof_refuses_unless_it_is_best_effort(lab):
    lab.do(setup(fpr=alone(wall("tcp dst port 23"), expect=[NO_TELNET])))
    assert "23  (proved for what the service takes at edge.in)" in (
        svcmgrd(lab, "service-show", "s0").stdout
    )
    assert "cannot be proved" in lab.refusal(setup(fpr=alone(ALMOST_SHUT)))
    appliance = ("External", "TO eth2, FROM eth3")
    keep = Expected(Demand.KEEP, "all", ("dst",))
    assert "mark it best-effort" in lab.refusal(setup(fpr=alone(appliance, expect=[keep])))
    assert not connects(lab, SERVER, 23, PATIENCE)

    marked = replace(NO_TELNET, best_effort=True)
    assert "is violated" in lab.refusal(setup(fpr=alone(wall("udp"), expect=[marked])))
    (remark,) = lab.do(setup(fpr=alone(ALMOST_SHUT, expect=[marked]))).remarks
    assert remark.text.startswith("cannot tell")
    assert "best-effort tcp dst port 23  (not proved)" in svcmgrd(lab, "service-show", "s0").stdout
    exported = svcmgrd(lab, "export", "s0").stdout
    assert '"best-effort tcp dst port 23"' in exported
    assert "No changes" in svcmgrd(lab, "plan", "-", input=exported).stdout
    stricter = svcmgrd(lab, "apply", "-", input=exported.replace("best-effort ", ""), check=False)
    assert stricter.returncode and "cannot be proved" in stricter.stdout + stricter.stderr


def test_a_long_list_does_not_outgrow_its_deny(lab):
    rules = [f"deny src 10.{n // 250}.{n % 250}.7 and tcp dst port {n + 99}" for n in range(20_000)]
    lab.do(setup(fpr=alone(wall("tcp dst port 23"), expect=[NO_TELNET])))
    assert "expectation" in lab.refusal(setup(fpr=alone(wall("\n".join([*rules, "allow all"])))))
    assert not connects(lab, SERVER, 23, PATIENCE)


def test_a_deny_is_refused_where_the_host_would_forward_the_packet(lab):
    guarded = alone(wall("tcp dst port 23"), admits="ip4", expect=[NO_TELNET])
    forward(lab, 1, 1)
    cause = lab.refusal(setup(fpr=guarded))
    assert "forwards IPv6 from eth0: narrow the pattern" in cause and "to protect" in cause
    assert lab.services() == {}

    narrowed = replace(NO_TELNET, pattern="ip4 and tcp dst port 23")
    lab.do(setup(fpr=replace(guarded, expectations=(narrowed,))))
    assert connects(lab, SERVER6, 23) and not connects(lab, SERVER, 23, PATIENCE)
    assert "forwards IPv4" in lab.refusal(setup(fpr=alone(wall("tcp"), admits="dst net 10/8")))

    lab.configure("edge", "flowstream", protect="eth0")
    lab.sigmgr("edge", "restart")
    lab.do(setup(fpr=guarded))
    assert not connects(lab, SERVER6, 23, PATIENCE)
    lab.configure("edge", "flowstream", protect="")
    lab.sigmgr("edge", "restart")


def test_a_narrower_service_keeps_the_wider_ones_deny(lab):
    wide = setup(0, alone(wall("tcp dst port 23"), expect=[NO_TELNET]))
    narrow = setup(1, alone(wall("udp dst port 69"), admits=f"src host {CLIENT}"))
    lab.do(narrow)
    assert "service s1" in lab.refusal(wide)
    lab.do(setup(0, alone(wall("tcp dst port 23"))))
    assert connects(lab, SERVER, 23)
    told = svcmgrd(lab, "why", "s0", f"tcp dst port 23 and src host {CLIENT}").stdout
    assert told.startswith("Gets through") and "service s1 takes it" in told

    lab.do(setup(1, alone(wall("tcp dst port 23"), admits=f"src host {CLIENT}")))
    lab.do(wide)
    assert "it takes traffic of service s0" in lab.refusal(narrow)
    assert not connects(lab, SERVER, 23, PATIENCE)

    lab.clear()
    assert [each.ok for each in lab.ask_all([wide, narrow])] == [True, False]


TWO_READINGS = "tcp or udp and dst port 53"


def test_a_pattern_that_misleads_is_refused_wherever_it_stands(lab):
    both = "'tcp or (udp and dst port 53)' or '(tcp or udp) and dst port 53'"
    many = "".join(f"deny dst port {port}\n" for port in range(1, 500))
    for fpr in (
        alone(wall(f"allow {TWO_READINGS}")),
        alone(wall(f"{many}allow {TWO_READINGS}")),
        alone(("Mirror", TWO_READINGS)),
        alone(("PolicyEnforcer", f"limit 1Mbps {TWO_READINGS}")),
        alone(("IDS", f'ONLY {TWO_READINGS}, drop a "evil"')),
        alone(("External", f"TO eth2, FROM eth3, ACTS_AS Mirror {TWO_READINGS}")),
        alone(admits=TWO_READINGS),
        alone(expect=[Expected(Demand.ALLOW, TWO_READINGS)]),
    ):
        assert both in lab.refusal(setup(fpr=fpr))
    click = f"FromDevice(in) -> MarkIPHeader(14) -> IPFilter(allow {TWO_READINGS}) -> ToDevice(out)"
    lab.do(setup(fpr=alone(wall("udp dst port 69"), ("Click", click))))
    write = uni.WriteRequest(service="s0", pm="edge.pm0", handler="rules", timeout_ms=1000 * LONG)
    assert "contradicts itself" in lab.refusal(replace(write, value="udp dst port 69 161"))
    exported = svcmgrd(lab, "export", "s0").stdout.replace("port 69", "port 69 161")
    planned = svcmgrd(lab, "plan", "-", input=exported, check=False)
    assert planned.returncode and "contradicts itself" in planned.stderr


def test_a_redirect_or_filter_that_can_never_match_is_refused(lab):
    def to(address):
        return [Action("to", ActionKind.REDIRECT, "edge.in", address=address, port=8080)]

    lab.exec("edge", "ip", "address", "add", "203.0.113.99/32", "dev", "lo")
    for own in (OWN, "203.0.113.99"):
        admits = f"dst host {own} and tcp dst port 80"
        cause = lab.refusal(setup(fpr=alone(admits=admits, actions=to(SERVER))))
        assert f"the redirect to {SERVER} can never match" in cause and "own address" in cause
    assert "filter can never" in lab.refusal(setup(fpr=alone(wall("tcp"), admits=admits)))
    assert "takes no IPv6" in lab.refusal(setup(fpr=alone(admits="ip4", actions=to(SERVER6))))

    lab.do(setup(fpr=alone(admits="dst host 198.19.0.99 and tcp", actions=to(SERVER))))
    listener = lab.socket("server")
    listener.bind((SERVER, 8080))
    listener.listen()
    lab.socket("client", socket.AF_INET).connect(("198.19.0.99", 80))


def test_what_was_stored_loads_and_may_be_changed_elsewhere(lab):
    dead = [Action("to", ActionKind.REDIRECT, "edge.in", address=SERVER6)]
    rules = f"deny udp dst port 69 161, allow {TWO_READINGS}"
    stored = {
        "s0": alone(wall(rules), admits=f"src host {CLIENT}", actions=dead),
        "s1": alone(
            ALMOST_SHUT, admits="src 198.18.1.1 or udp and src 1.1.1.1", expect=[NO_TELNET]
        ),
    }
    lab.do(*(setup(n, route(n, names=("edge",))) for n in range(2)))
    lab.await_services(range(2), "edge")
    first_format.rewrite(lab, "edge", lambda each: replace(each, fpr=stored[each.key.service]))
    forward(lab, 1, 0)
    lab.reboot("edge")
    lab.await_services(range(2), "edge")
    assert connects(lab, SERVER, 81)
    assert "(not proved)" in svcmgrd(lab, "service-show", "s1").stdout

    def changed(number, *pms):
        old = stored[f"s{number}"]
        fpro = replace(alone(*pms).fpros[0], actions=old.fpros[0].actions)
        return setup(number, replace(old, fpros=(fpro,)))

    lab.do(
        changed(0, wall(rules), wall("tcp dst port 81")), changed(1, ALMOST_SHUT, ("Mirror", ""))
    )
    assert not connects(lab, SERVER, 81, PATIENCE)
    assert "cannot be proved" in lab.refusal(changed(1, ALMOST_SHUT, wall("udp")))


def test_forgotten_rules_open_nothing(lab):
    policy = ("PolicyEnforcer", "deny tcp dst port 24, DEFAULT allow")
    lab.do(setup(fpr=alone(wall("tcp dst port 23"), policy)))
    for pm in ("edge.pm0", "edge.pm1"):
        for text in ((), ("#", "none")):
            done = svcmgrd(lab, "pm-write", "s0", pm, "rules", *text, check=False)
            assert done.returncode and "rules" in done.stderr
    assert "needs rules" in lab.refusal(setup(fpr=alone(wall("# Telnet\n"))))
    assert not any(connects(lab, SERVER, port, PATIENCE) for port in (23, 24))


def test_plan_says_which_connections_end(lab):
    lab.do(setup(fpr=alone(wall("allow tcp"))))
    changed = svcmgrd(lab, "export", "s0").stdout.replace("allow tcp", "allow udp")
    planned = svcmgrd(lab, "plan", "-", input=changed).stdout
    assert "connections that its new rules would not let open end" in planned

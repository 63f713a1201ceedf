"""Service files, read and written offline."""

import json
import random
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from msgspec.structs import replace

from flowsig.client.applying import change, plan_intent
from flowsig.fpr.describe.toml import inline
from flowsig.fpr.standby import switched
from flowsig.lang import CommandError, Interpreter
from flowsig.lang.export import export_file, export_service
from flowsig.lang.offline import history
from flowsig.lang.service_file import document, keys, reading, shapes
from flowsig.nslp import broker_api, uni
from flowsig.nslp.model import ActionKind, Connection, Direction, Interface, Pm, ServiceKey
from svcmgrd.output.catalogue import CATALOGUE
from tests.lang import service_file_reference

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
OFFICE = (EXAMPLES / "three-platforms.toml").read_text()
SHOP = (EXAMPLES / "web-shop.toml").read_text()
BROKER = (EXAMPLES / "broker.toml").read_text()
MANUAL = (ROOT / "docs/service-files.md").read_text()
SCHEMA = jsonschema.Draft7Validator(json.loads(service_file_reference.json_schema()))
COMMAND_FILES = [each for each in sorted(EXAMPLES.rglob("*.svc")) if "delete" not in each.name]


def read(text, catalogue=CATALOGUE):
    return reading.wanted(text, str(EXAMPLES / "a.toml"), catalogue).step.request


def running(request, fpr=None):
    fpr = fpr or request.fpr
    key = ServiceKey(fpr.platforms[0].name, request.tenant, request.service, request.flow)
    return uni.ServiceInfo(key, uni.State.ACTIVE, 7, fpr=fpr)


def essence(fpr):
    """All that a platform acts on, worked out without the code that export uses."""

    def of(fpro):
        ports = {each.name: each.name for each in fpro.interfaces}
        for pm in fpro.pms:
            for at, port in enumerate(pm.ports):
                earlier = sum(each.direction is port.direction for each in pm.ports[:at])
                label = port.nic if pm.type in ("Click", "Router") else ""
                ports[port.name] = pm.name, port.direction, earlier, label
        return (
            fpro.platform,
            sorted(fpro.interfaces, key=lambda each: each.direction),
            {replace(pm, ports=()) for pm in fpro.pms},
            set(ports.values()),
            {(ports[each.source], ports[each.target], each.pm) for each in fpro.connections},
            sorted(
                (replace(each, name="", peer_action="") for each in fpro.actions),
                key=lambda each: (each.kind, each.interface),
            ),
        )

    standbys = [(each.replaces, of(each.fpro)) for each in fpr.standbys]
    return [*map(of, fpr.fpros)], standbys, set(fpr.expectations)


def assert_round_trips(path):
    text = export_file(path, catalogue=CATALOGUE)
    SCHEMA.validate(tomllib.loads(text))
    found = history(path)
    if not found.changes:
        assert replace(read(text).intent, expectations=None) == found.steps[-1].request.intent
        return
    sent = [each.request for each in found.changes if isinstance(each.request, uni.SetupRequest)]
    before, after = sent[-1], read(text)
    assert essence(after.fpr) == essence(before.fpr)
    for name in ("service", "tenant", "flow", "head"):
        assert getattr(after, name) == getattr(before, name)
    assert change(after, [running(before)]).differences == []


def test_the_example_is_15_lines_and_the_same_as_the_command_file():
    lines = OFFICE.splitlines()
    assert len(lines) <= 15 and max(map(len, lines)) <= 100
    commands = history(EXAMPLES / "three-platforms.svc").changes[0].request
    assert essence(read(OFFICE).fpr) == essence(commands.fpr)
    assert essence(read(OFFICE.replace("port 69", "port 70")).fpr) != essence(commands.fpr)


@pytest.mark.parametrize("path", COMMAND_FILES, ids=lambda path: path.stem)
def test_every_example_round_trips(path):
    assert_round_trips(path)


def test_the_papers_example_round_trips(shared_inputs):
    assert_round_trips(shared_inputs / "three-platforms.svc")


def tangled(dice):
    """A route with odd names, and PMs that have several ports and are wired at random."""
    request = read(SHOP)
    head = request.fpr.fpros[0]
    odd = ['a "b"', "x\ny", "$(id)", "<é>", "\x1b[0m", "a.b", "#", "\\", "'''"]
    outputs, pms, wires = [head.interfaces[0].name], [], []
    for name in dice.sample(odd, dice.randint(0, 4)):
        ins, outs = (
            [
                Interface(f"{name}/{way}{at}", dice.choice("ab"), way, number=at)
                for at in range(dice.randint(1, most))
            ]
            for way, most in zip(Direction, (len(outputs), 3), strict=True)
        )
        dice.shuffle(outputs)
        wires += [(outputs.pop(), each.name, "") for each in ins]
        inner = {(dice.choice(ins), b) for b in outs} | {(a, dice.choice(outs)) for a in ins}
        wires += sorted((a.name, b.name, name) for a, b in inner)
        outputs += [each.name for each in outs]
        ports = tuple(dice.sample(ins + outs, len(ins + outs)))
        config = dice.choice(["", "\n  a\n\n" + name, name + '"""\r\t\x7f.'])
        pms.append(Pm(name, dice.choice(["Click", "Bridge"]), ports, config, name, False, ("a=b",)))
    wires += [(each, head.interfaces[1].name, "") for each in outputs]
    connections = tuple(Connection(str(at), *each) for at, each in enumerate(wires))
    head = replace(head, pms=tuple(dice.sample(pms, len(pms))), connections=connections)
    return replace(request, service=dice.choice(odd), fpr=request.fpr.with_fpro(0, head))


def test_tangled_routes_and_odd_names_round_trip():
    for seed in range(60):
        request = tangled(random.Random(seed))
        text = export_service(running(request))
        assert text.replace("\n", "").isprintable()
        back = read(text, None)
        assert (back.service, essence(back.fpr)) == (request.service, essence(request.fpr)), seed


def test_what_no_file_can_say_is_an_error(tmp_path):
    request = read(SHOP)
    (standby,) = request.fpr.standbys
    other = replace(standby.fpro, pms=(replace(standby.fpro.pms[0], config="tcp"),))
    for fpr, cause in (
        (replace(request.fpr, standbys=(replace(standby, fpro=other),)), "two different PMs"),
        (replace(request.fpr, unknown=(b"x",)), "a later Flowsig"),
    ):
        with pytest.raises(CommandError, match=cause):
            export_service(running(request, fpr))

    def exported(more, *service):
        (tmp_path / "a.svc").write_text(f"service-processing {EXAMPLES}/one-firewall.svc\n{more}")
        return export_file(tmp_path / "a.svc", *service)

    with pytest.raises(CommandError, match="writes to the running PM 'web'"):
        exported("pm-write site web rules tcp")
    with pytest.raises(CommandError, match=r"2 services \(site, office\)"):
        exported(f"configuration-erase\napply {EXAMPLES}/three-platforms.toml")
    assert "edge" in exported(f"apply {EXAMPLES}/three-platforms.toml", "office")
    resent = exported("interface-config-string web-in BURST 1\nssreq-send up x 192.0.2.21 7 1")
    assert resent.startswith("# Left out, since it has no effect: 'BURST 1'")
    assert reading.wanted(resent, "a").step.target == ("192.0.2.21", 7)


def test_lists_of_tables_are_the_same_as_tables():
    listed = re.sub(r"\[(platform|pm)\.(\w+)]", r'[[\1]]\nname = "\2"', SHOP)
    assert read(listed) == read(SHOP)
    SCHEMA.validate(tomllib.loads(listed))


def test_a_standby_runs_the_pms_of_its_platform_unless_it_has_its_own():
    def pms(text):
        return [pm.name for pm in read(text).fpr.standbys[0].fpro.pms]

    assert pms(SHOP) == ["tap"]
    on_core = SHOP.replace('on = "dc"', 'on = "core"')
    assert pms(on_core) == ["tap", "web"]
    assert pms(on_core.replace('on = "core"', 'on = ["core", "spare"]', 1)) == ["tap"]


def test_the_long_form_gives_every_action():
    text = """service = "s"
    [platform.a]
    address = "192.0.2.1"
    in = { nic = "e0", address = "10.0.0.1", border = { peer = "10.0.0.2", id = 5 } }
    out = ["e1 10.0.1.1", { nic = "e2", address = "10.0.2.1", tunnel = "b-in2" }]
    links = [["a-in", "a-out2"], ["a-in", "a-out"]]
    [platform.b]
    address = "192.0.2.2"
    in = [{ nic = "e0", address = "10.1.0.1", dns = "www.example.org", filter = "tcp dst port 80" },
          { nic = "e1", address = "10.0.2.2", redirect = "10.9.9.9:81" }]
    out = { nic = "e2", address = "10.1.2.1", next-hop = "10.1.2.9", check = "10.9.9.1" }
    """
    with pytest.raises(CommandError, match="'a-in' is connected twice"):
        read(text)
    text = text.replace(', ["a-in", "a-out"]', "")
    request = read(text.replace("tunnel =", 'reroute = { match = "udp", by = "a-out" }, tunnel ='))
    actions = {each.kind: each for fpro in request.fpr.fpros for each in fpro.actions}
    # test_ends.py has the kinds that need a replica.
    assert set(actions) == set(ActionKind) - {ActionKind.FLOATING, ActionKind.ANNOUNCE}
    assert (actions["tun-upstream"].interface, actions["redirect"].port) == ("b-in2", 81)
    assert read(export_service(running(request))) == request


@pytest.mark.parametrize(
    ("text", "old", "new", "error"),
    [
        (SHOP, "version = 1", "version = 2\nnew = 1", "2: this Flowsig reads version 1, not 2"),
        (SHOP, "service =", "name =", "3: .* no key 'name'; did you mean 'service'"),
        (SHOP, 'service = "shop"', "", "1: a service file needs 'service'"),
        (SHOP, '"acme"', "acme", "4: not TOML: .*put text in quotes"),
        (SHOP, '"acme"', "99", "4: tenant takes text, not 99"),
        (SHOP, "dst net", "dst nett", "5: .*did you mean 'net'"),
        (SHOP, "filter =", "bandwidth = 5\nfilter =", "5: bandwidth is for a broker"),
        (SHOP, 'address = "192.0.2.11"', 'adress = "192.0.2.11"', "8: .*did you mean 'address'"),
        (SHOP, 'address = "192.0.2.11"', "", "7: platform 'edge' needs 'address'"),
        (SHOP, "lan0 10.10.0.1", "lan0", "9: in takes a NIC and its address"),
        (SHOP, "10.10.0.1", "10.10.0.1/24", "9: .*leave the prefix length out"),
        (SHOP, "[platform.core]", "[platform.edge]", "12: this key or name is given twice"),
        (SHOP, "192.0.2.12", "192.0.2.11", "12: 'edge' and 'core' are both at"),
        (SHOP, 'for = "core"', 'for = "spare"', "18: 'spare' is itself a replica"),
        (SHOP, 'for = "core"', 'for = "core"\nbeside = "core"', "19: a replica either waits"),
        (SHOP, "version = 1", 'heartbeat = "20"', "2: a heartbeat is whole milliseconds from 5ms"),
        (SHOP, 'on = "edge"', 'on = "egde"', "29: unknown platform 'egde'; did you mean 'edge'"),
        (SHOP, 'on = "edge"', 'on = ["edge", "dc"]', "29: a PM is on one platform"),
        (SHOP, 'on = "edge"', "", "28: pm 'guard' needs 'on'"),
        (SHOP, "udp dst port 69", "udp dst prt 69", "33: PM 'guard': rule .*did you mean 'port'"),
        (SHOP, '"Mirror"', '"Miror"', "39: unknown PM type 'Miror'; did you mean 'Mirror'"),
        (SHOP, "web-server.rules", "lost.rules", r"45: cannot read .*lost\.rules: No such"),
        (SHOP, "web-server.rules", "/dev/null", "45: /dev/null is empty"),
        (SHOP, "file =", 'rules = "tcp"\nfile =', "46: give rules or file, not both"),
        (SHOP, '"udp and', '"from dc-ot udp and', "49: .*did you mean 'dc-out'"),
        (SHOP, "in = ", 'links = [["edge-in", "gaurd"]]\nin = ', "9: .*did you mean 'guard'"),
        (SHOP, "in = ", 'links = [["edge-in", "guard"]]\nin = ', r"\d+: .*is not connected"),
        (OFFICE, ", in =", ",\n in =", "6: not TOML: .*must end on its line"),
        (OFFICE, "[pm]", "[pm]\non = 1", r"11: 'on' stands in no pm: write \[pm.NAME]"),
        (BROKER, '"guard", ', "", "12: pm 'guard' is not in the chain"),
        (BROKER, '"NAT"', '"NAP"', "9: unknown PM type 'NAP'; did you mean 'NAT'"),
        (BROKER, "{ type", '{ on = "a", type', r"12: on needs \[platform] tables"),
        (BROKER, "chain =", 'method = "best"\nchain =', "9: expected auto or midas"),
        (BROKER, "source =", "#", "1: a service needs .* or a source and a destination"),
        (BROKER, BROKER, (EXAMPLES / "providers.toml").read_text(), "1: this is a topology"),
    ],
    ids=lambda value: value[:20],
)
def test_an_error_names_line_and_cause(text, old, new, error):
    with pytest.raises(CommandError, match=rf"a\.toml:{error}"):
        read(text.replace(old, new, 1))


def test_the_schema_and_the_reader_agree_and_neither_crashes():
    """Each value of some files in turn is replaced by one of every type, or taken away."""

    def mutants(value):
        yield from ("", "x", 0, 1.5, True, [], [[]], {}, {"x": 1})
        if isinstance(value, dict):
            for key, each in value.items():
                yield {other: value[other] for other in value if other != key}
                yield from (value | {key: mutant} for mutant in mutants(each))
        elif isinstance(value, list) and value:
            yield from ([mutant, *value[1:]] for mutant in mutants(value[0]))

    verdicts = set()
    for original in (BROKER, re.findall(r"(?s)```toml\n(.*?)```", MANUAL)[-1]):
        for values in filter(lambda each: isinstance(each, dict), mutants(tomllib.loads(original))):
            text = "\n".join(f"{key} = {inline(each)}" for key, each in values.items())
            try:
                shapes.checked(document.parse(text, "a"), keys.FILE, "file")
                fits = "platform" in values or {"source", "destination"} <= set(values)
            except CommandError:
                fits = False
            assert SCHEMA.is_valid(values) == fits, text
            verdicts.add(fits)
            try:
                read(text)
            except CommandError as error:
                assert error.place, text
    assert verdicts == {True, False}


def test_every_value_knows_its_line():
    text = """# a "comment" = [
    "a.b" . c = [ 1.5, 1979-05-27 07:32:00Z,  # ]
      { d = '#"', e = "\\"]" },
    ]
    f = '''
    g = 1
    ''''
    [[h]]
    [[h]]
    [h.i]
    j = ""
    """
    file = document.parse(text, "x").value
    first, _, table = file["a.b"].value["c"].value
    assert [each.place.line for each in (first, table.value["e"], file["f"])] == [2, 3, 5]
    assert file["f"].text_lines == range(6, 8)
    assert file["h"].value[1].value["i"].value["j"].place.line == 11


def test_the_manual_and_the_schema_are_current_and_its_files_are_valid():
    hint = "regenerate it with `python -m tests.lang.service_file_reference [schema]`"
    assert MANUAL.endswith(service_file_reference.markdown() + "\n"), hint
    schema = (ROOT / "docs/service-file.schema.json").read_text()
    assert schema == service_file_reference.json_schema() + "\n", hint
    jsonschema.Draft7Validator.check_schema(json.loads(schema))
    office, expect, broker, long = re.findall(r"(?s)```toml\n(.*?)```", MANUAL)
    assert office in OFFICE and broker in BROKER
    assert len(read(office + expect).fpr.expectations) == 4
    assert len(read(long).fpr.fpros[0].connections) == 7


def differences(old, new):
    found = change(read(new), [running(read(old))]).differences
    return [(e.sign, e.kind, e.name, [d.sign + d.text for d in e.details]) for e in found]


def test_a_plan_goes_rule_by_rule():
    def rules(ports):
        listed = "".join(f'"deny tcp dst port {each}",' for each in ports)
        return SHOP.replace('"deny tcp dst port 23",', listed, 1)

    ((*_, details),) = differences(rules(range(1, 20)), rules([*range(1, 9), 80, *range(10, 20)]))
    assert details == [
        " (6 unchanged)",
        *(
            f"{sign}deny tcp dst port {n}"
            for sign, n in zip("  -+  ", (7, 8, 9, 80, 10, 11), strict=True)
        ),
        " (10 unchanged)",
    ]
    assert differences(OFFICE, OFFICE.replace('"tcp port 23', '"allow tcp port 23'))[0][3] == [
        "-deny tcp port 23",
        "-allow all",
        "+allow tcp port 23",
        "+deny all",
    ]


def test_a_plan_shows_a_new_order_a_move_and_a_lost_expectation():
    lines = OFFICE.splitlines()
    lines[10:12] = lines[11], lines[10]
    ((_, kind, _, (detail,)),) = differences(OFFICE, "\n".join(lines))
    assert kind == "service" and '-> ["tap", "guard", ' in detail
    assert differences(OFFICE, OFFICE.replace('on = "core"', 'on = "dc"')) == [
        ("~", "pm", "scrub", ['~on = "core" -> "dc"'])
    ]
    bare = SHOP[: SHOP.index("[expect]")]
    assert [each[:2] for each in differences(SHOP, bare)] == [("-", "expect")]
    assert read(bare).following(read(SHOP).fpr).expectations == ()


def test_a_change_expects_the_generation_that_it_was_compared_with():
    request = read(SHOP)
    assert change(request, [running(request)]).request.expected == 7
    assert change(request, [running(replace(request, tenant="other"))]).request.expected == 0
    assert change(replace(request, expected=3), [running(request)]).request.expected == 3


def test_a_plan_keeps_the_expectations_that_a_command_file_keeps():
    request = read(SHOP)
    silent = replace(request, fpr=replace(request.fpr, expectations=()))
    assert change(silent, [running(request)]).differences == []

    intent = read(BROKER + '[expect]\ndeny = "udp"').intent
    booked = broker_api.ServiceInfo(intent.tenant, intent.service, "active", intent=intent)
    reply = broker_api.Reply(uni.Outcome.DONE, services=(booked,))
    client = SimpleNamespace(ask=lambda *_: reply)
    assert plan_intent(client, broker_api.Send(replace(intent, expectations=None)), 1) == []
    assert [each.sign for each in plan_intent(client, read(BROKER), 1)] == ["-"]


ONE_PM = """
interface-add external in eth0 FromNetFront ingress 10.0.0.1
interface-add external out eth1 ToNetFront egress 10.0.1.1
interface-add internal first nic1 virtual ingress 1
interface-add internal onward nic2 virtual egress 2
pm-add box builtin {} True none first onward
pm-config-string box {}
pm-connect external c1 in first
pm-connect internal c2 first onward box
pm-connect external c3 onward out
platform-add edge 192.0.2.1 50002
platform-config-interface edge in out
platform-config-pm edge box
platform-config-connection edge c1 c2 c3
fpr-create office
fpr-build office edge
"""


@pytest.mark.parametrize(
    ("kind", "config", "labels"),
    [
        ("Router", "10.0.0.0/8 onward", ["nic1", "onward"]),
        ("Router", "10.0.0.0/8 nic2", ["nic1", "nic2"]),
        ("Click", "FromDevice(first) -> ToDevice(onward)", ["first", "onward"]),
        ("Click", "first :: FromDevice(nic1) -> ToDevice(onward)", ["nic1", "onward"]),
    ],
)
def test_export_keeps_the_words_by_which_a_pm_knows_its_ports(tmp_path, kind, config, labels):
    (tmp_path / "a.svc").write_text(ONE_PM.format(kind, config))
    (pm,) = read(export_file(tmp_path / "a.svc")).fpr.fpros[0].pms
    assert [each.nic for each in pm.ports] == labels


def test_export_gives_no_file_that_cannot_run(tmp_path):
    (tmp_path / "a.svc").write_text(ONE_PM.format("Router", "10.0.0.0/8 onward, default nic2"))
    with pytest.raises(CommandError, match="no service file can say this: PM 'box'"):
        export_file(tmp_path / "a.svc", catalogue=CATALOGUE)


def test_export_says_so_if_a_platform_has_no_egress():
    request = read(OFFICE)
    bare = [replace(each, connections=(), actions=()) for each in request.fpr.fpros]
    bare[1] = replace(bare[1], interfaces=bare[1].interfaces[:1])
    with pytest.raises(CommandError, match="no service file can say this"):
        export_service(running(request, replace(request.fpr, fpros=tuple(bare))))


def test_a_standby_that_has_taken_over_stays():
    request = read(SHOP)
    moved = running(request, switched(request.fpr, request.fpr.standbys[0]))
    same = change(request, [moved])
    assert not same.differences and same.request.fpr == moved.fpr
    assert same.notes == ["spare has taken the place of core, and keeps it"]
    other = change(read(SHOP.replace("port 514", "port 515")), [moved])
    assert [each.name for each in other.differences] == ["tap"]
    assert [each.name for each in other.request.fpr.platforms] == ["edge", "spare", "dc"]


def test_delete_needs_no_rule_file(tmp_path):
    (tmp_path / "a.toml").write_text(SHOP)
    (planned,) = Interpreter(CATALOGUE).run_line(f"delete {tmp_path}/a.toml 4")
    assert planned.step.request == uni.DeleteRequest(
        service="shop", tenant="acme", flow="main", head="192.0.2.11", expected=4
    )


def test_flowcheck_names_the_lines_of_the_file(tmp_path):
    text = SHOP.replace('23",\n', '23",\n  # TFTP\n\n', 1).replace('"udp and', '"icmp and')
    (tmp_path / "a.toml").write_text(text)
    (tmp_path / "web-server.rules").write_text((EXAMPLES / "web-server.rules").read_text())
    command = [Path(sys.executable).with_name("flowcheck"), "a.toml", "--only", "expect"]
    command += ["--trace", "udp dst port 69"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "VIOLATED    expect: allow" not in done.stdout
    for found in ("deny udp dst port 69  [a.toml:35]", "a.toml:51", "[web-server.rules:4]"):
        assert found in done.stdout

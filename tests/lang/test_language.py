import codecs
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsig.fpr.validate import incompleteness
from flowsig.lang import CommandError, Interpreter, survey
from flowsig.lang.completion import completions
from flowsig.lang.reference import markdown
from flowsig.lang.table import FORMS
from flowsig.nslp import uni
from flowsig.nslp.model import ActionKind

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "three-platforms.svc"
TEXT = EXAMPLE.read_text()


@pytest.fixture
def session():
    interpreter = Interpreter()
    interpreter.run_file(EXAMPLE)
    return interpreter


def run(interpreter, *lines):
    return [each.step for line in lines for each in interpreter.run_line(line)]


def requests_of(path):
    return [each.step.request for each in Interpreter().run_file(path)]


def test_the_published_example(shared_inputs):
    setup, deletion = Interpreter().run_file(shared_inputs / "three-platforms.svc")
    request = setup.step.request
    assert (setup.step.label, setup.step.target) == ("NOME", ("10.0.2.163", 50001))
    assert (request.service, request.tenant, request.flow) == ("1", "99", "fid1")
    assert request.timeout_ms == 60_000
    head, middle, _ = request.fpr.fpros
    assert [(pm.type, pm.config) for pm in head.pms] == [
        ("Firewall", "http port 8080"),
        ("Mirror", "udp port 10000"),
        ("SimpleQueue", "8012"),
    ]
    assert middle.interfaces[0].config == "MACADDR, BURST 10"
    assert [each.name for each in middle.actions] == ["tun1up", "tun2down"]
    assert deletion.step.request == uni.DeleteRequest(
        service="1", tenant="99", flow="fid1", head="10.0.2.163", timeout_ms=500_000
    )


def test_every_published_command_exists():
    published = {
        "action": "attract-dns delete filter forward redirect reroute tun-downstream tun-upstream",
        "configuration": "erase",
        "fpr": "add-actions build create delete show",
        "interface": "add config-string del show",
        "platform": "add config-connection config-interface config-pm del show",
        "pm": "add config-file config-string connect del show",
        "service": "processing list show",
    } | dict.fromkeys(("notify", "sdreq", "ssreq"), "build create delete send")
    names = {f"{noun}-{verb}" for noun, verbs in published.items() for verb in verbs.split()}
    assert names - set(FORMS) == set()


def test_the_reference_is_current():
    page = (ROOT / "docs" / "commands.md").read_text()
    assert page.endswith(markdown() + "\n"), "paste in `python -m flowsig.lang.reference`"


VARIANTS = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": codecs.BOM_UTF8 + TEXT.encode(),
    "utf-16": TEXT.encode("utf-16"),
    "big-endian utf-16": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "tabs and blanks": re.sub(r"(?m)^(\S+) +(.*)", "\t\\1\t\\2 \t\n", TEXT).encode(),
    "no final newline": TEXT.rstrip().encode(),
    "upper case": re.sub(
        r"(?m)^\S+|(ex|in)ternal|virtual|(in|e)gress|True|none", lambda m: m[0].upper(), TEXT
    ).encode(),
    "comments": re.sub(r"(?m)^(pm-add|fpr|ssreq).*", r"\g<0> # it's \"so\"", TEXT).encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_means_the_same_however_it_is_saved(name, tmp_path):
    (tmp_path / "a.svc").write_bytes(VARIANTS[name])
    assert requests_of(tmp_path / "a.svc") == requests_of(EXAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("pm-add guard", "pm-ad guard", "unknown command 'pm-ad'; did you mean 'pm-add'?"),
        ("external edge-in", "externl edge-in", "did you mean 'external'?"),
        ("e2 guard-in", "e2 gaurd-in", "unknown interface 'gaurd-in'; did you mean 'guard-in'?"),
        ("office edge core dc", "office edge core edge", "'edge' is named twice"),
        ("to-core   from-edge", "to-core from-egde", "'from-egde'; did you mean 'from-edge'?"),
        ("from-edge edge-out", "from-edge edge-in", "external ingress, not an external egress"),
        ("internal tap-in ", "internal guard-in ", "'guard-in' is already defined, at "),
        ("True none tap-in", "True none guard-in", "'guard-in' is a port of PM 'guard'"),
        ("True none tap-in", "True tap-in", "expected KEY=VALUE"),
        ("lan0 FromNetFront", "lan0 ToNetFront", "an ingress is FromNetFront"),
        ("10.10.0.1", "10,10.0.1", "write a dot, not a comma"),
        ("10.10.0.1", "10.10.0.1/24", "leave the prefix length out"),
        ("192.0.2.12 50002", "192.0.2.12 500020", "is not a port"),
        ("192.0.2.12 50002", "192.0.2.12", "PORT is missing; usage: platform-add NAME"),
        ("fpr-create office", "fpr-create office now", "'now' is one word too many"),
        ("fpr-create office", "fpr-create \u201coffice\u201d", "curly quote"),
        ("guard-out  guard", "guard-out", "name it: 'guard'"),
        ("50001 10", "50001 0,5", "write a dot, not a comma"),
    ],
)
def test_a_mistake_is_reported_at_its_line(old, new, cause, tmp_path):
    file = tmp_path / "a.svc"
    file.write_text(TEXT.replace(old, new, 1))
    with pytest.raises(CommandError) as error:
        Interpreter().run_file(file)
    line = TEXT[: TEXT.index(old)].count("\n") + 1
    assert str(error.value).startswith(f"{file}:{line}: ")
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["platform-remove edge e4"], "port 'tap-in' of PM 'tap' is not connected"),
        (["ssreq-build up s t f 192.0.2.12 office"], "head, 'edge', is at 192.0.2.11"),
        (["fpr-remove-actions office from-core"], "'to-dc' has one end only"),
        (
            ["pm-connect internal back tap-out guard-in", "platform-config-connection edge back"],
            "loop",
        ),
    ],
)
def test_a_route_is_validated_when_it_is_sent(session, lines, cause):
    run(session, *lines)
    with pytest.raises(CommandError, match=cause):
        run(session, "ssreq-send up again 192.0.2.11 50001 1")


def test_an_incomplete_route_is_let_through(session):
    (send,) = run(session, "platform-remove core c1 c2 c3", "ssreq-send up x 192.0.2.11 50001 1")
    assert "no connections" in incompleteness(send.request.fpr)


@pytest.mark.parametrize(
    ("line", "user"),
    [
        ("interface-del guard-in", "PM 'guard', connection 'e1', connection 'e2'"),
        ("interface-del core-in", "platform 'core', connection 'c1', action 'to-core'"),
        ("pm-del tap", "platform 'edge', connection 'e4'"),
        ("pm-disconnect e1", "platform 'edge'"),
        ("platform-del dc", "FPR 'office'"),
        ("action-delete to-dc", "FPR 'office'"),
        ("fpr-delete office", "set-up request 'up'"),
    ],
)
def test_what_is_in_use_cannot_be_deleted(session, line, user):
    before = session.model.fpr("office")
    with pytest.raises(CommandError, match=f"is in use by {user}"):
        run(session, line)
    assert session.model.fpr("office") == before


def test_everything_can_be_deleted_from_the_top_down(session):
    model = session.model
    for command, names in [
        ("ssreq-delete", ["up"]),
        ("fpr-delete", model.fprs),
        ("action-delete", model.actions),
        ("platform-del", model.platforms),
        ("pm-disconnect", model.connections),
        ("pm-del", model.pms),
        ("interface-del", model.interfaces),
    ]:
        run(session, *[f"{command} {name}" for name in names])
    assert not any(model.tables.values())
    assert session.run_file(EXAMPLE)[0].step.request == requests_of(EXAMPLE)[0]


def test_a_request_holds_the_route_as_it_was_when_sent():
    plan = Interpreter().run_file(ROOT / "examples/update.svc")
    first, second, _ = (each.step for each in plan)
    assert "203.0.113.0/24" in first.request.fpr.fpros[0].pms[0].config
    assert "8443" in second.request.fpr.fpros[0].pms[0].config
    assert plan[-1].used == (("192.0.2.21", 50001),)


def test_the_rest_of_the_line_stays_as_typed(session):
    text = 'a  "b" # c \u201cd\u201d'
    (send,) = run(
        session,
        f"pm-config-string tap {text}",
        "notify-create 'a note'",
        f'notify-build "a note" s t f FD00:0::1 {text}',
        "notify-send 'a note' x fd00::1 50001 .5 # a comment",
    )
    assert session.model.pms["tap"].config == send.request.text == text
    assert (send.request.head, send.request.timeout_ms) == ("fd00::1", 500)
    with pytest.raises(CommandError, match="WIRE must stand alone"):
        run(session, "interface-config-string edge-in WIRE # transparent")


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("filter a edge-in tcp port 80", {"kind": ActionKind.FILTER, "pattern": "tcp port 80"}),
        ("forward a dc-out FD00::9", {"kind": ActionKind.FORWARD, "address": "fd00::9"}),
        ("redirect a dc-out 10.0.0.9", {"address": "10.0.0.9", "port": 0}),
        ("redirect a dc-out 10.0.0.9:81", {"address": "10.0.0.9", "port": 81}),
        ("redirect a dc-out fd00::9:81", {"address": "fd00::9:81", "port": 0}),
        ("redirect a dc-out [fd00::9]:81", {"address": "fd00::9", "port": 81}),
        ("reroute a dc-out core-out udp", {"other_interface": "core-out", "pattern": "udp"}),
        ("attract-dns a edge-in www.example.org", {"hostname": "www.example.org", "ttl": 60}),
        ("attract-dns a edge-in example.org. 5", {"kind": ActionKind.ATTRACT_DNS, "ttl": 5}),
    ],
)
def test_actions(session, line, fields):
    run(session, f"action-{line}")
    action = session.model.actions["a"]
    assert {name: getattr(action, name) for name in fields} == fields


def test_a_faulty_file_takes_no_effect(session, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/outer.svc").write_text("configuration-erase\nservice-processing inner.svc")
    (tmp_path / "sub/inner.svc").write_text("fpr-create new\n\nfpr-build new nowhere")
    with pytest.raises(CommandError, match=r"sub/inner\.svc:3: unknown platform 'nowhere'"):
        run(session, f"service-processing {tmp_path}/sub/outer.svc")
    assert list(session.model.fprs) == ["office"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"service-processing ./a.svc", r"a\.svc:1: .* runs itself"),
        (b"service-processing b.svc", r"a\.svc:1: cannot read .*b\.svc: No such file"),
        (b"apply a.svc", r"a\.svc:1: .*a\.svc is no service file"),
        (b"help\n# caf\xe9\n", r"a\.svc:2: this is not UTF-8"),
        (b"\x7fELF\0\0", "not a text file"),
        ("help\n".encode("utf-16-le"), r"a\.svc:1: .*UTF-16 with no byte-order mark"),
        ("help\n".encode("utf-32"), r"a\.svc:1: .*UTF-32"),
        ("help\nhelp".encode("utf-16")[:-1], r"a\.svc:2: this is not UTF-16"),
    ],
)
def test_files_that_cannot_run(content, cause, tmp_path):
    (tmp_path / "a.svc").write_bytes(content)
    with pytest.raises(CommandError, match=cause):
        Interpreter().run_file(tmp_path / "a.svc")


def test_nesting_is_bounded(tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.svc").write_text(f"service-processing {number + 1}.svc")
    with pytest.raises(CommandError, match="more than 16 nested files"):
        Interpreter().run_file(tmp_path / "0.svc")


def test_survey_finds_routes_that_are_unsent_or_erased(tmp_path):
    unsent = TEXT[: TEXT.index("ssreq-create")]
    other = f"service-processing {ROOT}/examples/update.svc"
    (tmp_path / "a.svc").write_text(f"{unsent}\nconfiguration-erase\n{other}\nconfiguration-erase")
    found = survey(tmp_path / "a.svc")
    assert [fpr.name for fpr in found.fprs] == ["site", "site", "office"]
    assert found.targets == (("192.0.2.21", 50001),)
    (tmp_path / "a.svc").write_text(unsent + "platform-remove edge e1")
    with pytest.raises(CommandError, match="not connected"):
        survey(tmp_path / "a.svc")


@pytest.mark.parametrize(
    ("before", "start", "expected"),
    [
        ("", "PM-CONF", ["pm-config-file", "pm-config-string"]),
        ("pm-connect ", "", ["external", "internal"]),
        ("pm-connect internal x ", "gu", ["guard-in", "guard-out"]),
        ("fpr-build office edge ", "", ["core", "dc", "edge"]),
        ("action-filter f ", "", ["core-in", "dc-in", "edge-in"]),
        ("interface-add external x eth0 ", "F", ["FromNetFront"]),
        ("help ", "fpr-bu", ["fpr-build"]),
        ("service-processing ", f"{ROOT}/examp", [f"{ROOT}/examples/"]),
        ("fpr-create x ", "", []),
        ("nonsense ", "", []),
    ],
)
def test_completion(session, before, start, expected):
    assert completions(session.model, before, start) == expected


WORDS = st.sampled_from(sorted(set(TEXT.split()))) | st.text(max_size=5)
NAMES = st.sampled_from(sorted(FORMS))


@given(st.lists(st.tuples(NAMES, st.lists(WORDS, max_size=7)), max_size=6))
def test_any_line_runs_or_gives_a_clean_error(lines):
    interpreter = Interpreter()
    interpreter.run_file(EXAMPLE)
    for name, words in lines:
        line = " ".join([name, *words])
        completions(interpreter.model, line + " ", "")
        try:
            run(interpreter, line, "fpr-show", "platform-show", "pm-show")
        except CommandError as error:
            assert error.cause


def test_standbys():
    session = Interpreter()
    session.run_file(ROOT / "examples" / "standby.svc")

    def standbys(*lines):
        (fpr,) = run(session, *lines, "fpr-show office")[-1].fprs
        return [(each.replaces, each.fpro.platform.name) for each in fpr.standbys]

    assert standbys() == standbys("fpr-build office edge core dc") == [("core", "spare")]
    for line, cause in {
        "fpr-standby office spare spare": "'spare' is not on the FPR",
        "fpr-standby office core dc": "already has 'dc'",
        "fpr-standby office core spare": "already has 'spare'",
        "fpr-remove-standby office core": "has no standby 'core'",
        "platform-del spare": "in use by FPR 'office'",
    }.items():
        with pytest.raises(CommandError, match=cause):
            run(session, line)
    run(session, "action-redirect turn spare-out 198.19.0.9", "fpr-add-actions office spare turn")
    assert standbys("fpr-remove-standby office spare", "action-delete turn") == []
    assert standbys("fpr-standby office core spare", "fpr-build office edge spare dc") == []


def test_the_expected_generation(session):
    def expected(*lines, request="ssreq-send up"):
        return run(session, *lines, f"{request} label 192.0.2.11 50001 1")[-1].request.expected

    assert expected() is None
    assert expected("ssreq-expect up 0") == 0
    assert expected("ssreq-expect up") is None
    assert expected("ssreq-expect up 2", "ssreq-build up a b c 192.0.2.11 office") is None
    run(session, "sdreq-create down", "sdreq-build down a b c 192.0.2.11")
    assert expected("sdreq-expect down 7", request="sdreq-send down") == 7


@pytest.mark.parametrize("command", ["pm-config-file wall", "pm-write-file office wall rules"])
def test_an_empty_file_does_not_open_a_firewall(command):
    interpreter = Interpreter()
    for end, direction, number in (("in", "ingress", 1), ("out", "egress", 2)):
        interpreter.run_line(f"interface-add internal {end} {end} virtual {direction} {number}")
    interpreter.run_line("pm-add wall builtin Firewall True none in out")
    with pytest.raises(CommandError, match="/dev/null is empty"):
        interpreter.run_line(f"{command} /dev/null")

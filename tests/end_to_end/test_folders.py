"""A folder of services under git on three heads: plan, apply, prune, history and rollback."""

import contextlib
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pexpect
import pytest

from flowsig import check, lang
from flowsig.client import Client, Refused
from tests.end_to_end.estate import ADDRESSES, HEADS, Estate, service, write
from tests.end_to_end.probes import EXAMPLES, connects, eventually, kernel_entries, setting
from tests.end_to_end.steady import Steady
from tests.lab import FLOWLAB, SERVER

PATIENCE = 40
PAIR = (EXAMPLES / "redundant-pair.toml").read_text()
LIMITS = {
    "flowstream.claim-addresses": "203.0.113.7",
    "tenant acme.nics": "lan0 wan0 wan1 wan2",
    "tenant acme.prefixes": "198.18.128.0/17",
    "tenant acme.max-pms": 4,
    "dc:tenant acme.max-services": 2,
}
ACME = 'tenant = "acme"'


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    options = (f"--set={key}={value}" for key, value in LIMITS.items())
    with Estate(write(tmp_path_factory.mktemp("lab"), range(3)), *options) as lab:
        yield lab


@pytest.fixture
def lab(standing):
    yield standing
    standing.clear()


def git(folder, *words):
    identity = ("-c", "user.name=operator", "-c", "user.email=operator@example.org")
    subprocess.run(["git", *identity, "-C", folder, *words], check=True, capture_output=True)


def commit(folder):
    git(folder, "add", "--all")
    git(folder, "commit", "--message", "a change")


def actions(ended):
    services = ended.json["services"]
    return {each["service"]: each["action"] for each in services if each["action"] != "none"}


def nat(address):
    return f'[pm.nat]\non = "dc"\ntype = "NAT"\nconfig = "{address}"\n'


def test_twenty_services_in_git(lab, tmp_path):
    def svcmgrd(*words):
        return lab.exec("operator", "svcmgrd", *words, cwd=net, check=False)

    net = write(tmp_path / "net", range(20))
    git(net, "init")
    commit(net)
    assert svcmgrd("apply", ".").stdout.endswith("apply: 20 set up, 0 unchanged\n")
    first = lab.generations()
    assert first.keys() == {f"s{each}" for each in range(20)}
    assert "No changes: 20 services" in lab.run("plan", net, "--prune", "--exit-code").out

    with Steady(lab, tcp_port=80, rate=2000) as traffic:
        write(net, s0=service(0, "udp port 69, tcp port 445"))
        git(net, "rm", "s7.toml")
        commit(net)
        assert actions(lab.run("--json", "apply", net)) == {"s0": "update"}
        assert "s7" in lab.generations() and not connects(lab, SERVER, 445, 0.3)
        assert actions(lab.run("--json", "apply", net, "--prune")) == {"s7": "delete"}

        lab.run("pm-write", "s4", "guard", "rules", "tcp port 9")
        drift = svcmgrd("plan", ".", "--exit-code")
        assert drift.returncode == 3 and "    - deny tcp port 9\n" in drift.stdout
        assert "Plan: 0 to set up, 1 to update, 0 to delete, 18 unchanged." in drift.stdout
        lab.run("plan", net)
        lab.run("plan", net / "s4.toml", "--exit-code", status=3)

        lab.run("rollback", "s0")
        assert connects(lab, SERVER, 445)
    traffic.assert_flawless()

    *_, applied, edited, back = lab.run("--json", "history", "s0").json["revisions"]
    assert [each["what"] for each in (applied, edited, back)] == [
        *["apply from folder prod"] * 2,
        f"rollback to generation {first['s0']}",
    ]
    assert {each["by"] for each in (applied, edited, back)} == {"admin operator"}
    assert {"sign": "+", "text": "deny tcp port 445"} in edited["differences"][0]["details"]
    assert "pm-write guard rules\n    ~ pm guard\n" in lab.run("history", "s4").out

    git(net, "revert", "--no-edit", "HEAD")
    assert actions(lab.run("--json", "apply", net, "--prune")) == {"s4": "update", "s7": "set-up"}
    assert svcmgrd("plan", ".", "--prune", "--exit-code").returncode == 0


def test_prune_takes_only_what_came_under_the_folders_name(lab, tmp_path):
    work = write(tmp_path / "work", [0, 1], name="blue")
    lab.run("apply", work)
    lab.run("apply", write(tmp_path / "single", [2], name="") / "s2.toml")
    lab.run("apply", write(tmp_path / "unnamed", [3], name=""))
    tenants = write(tmp_path / "acme", name="green", s130=service(130, more=ACME))
    lab.run("apply", tenants, tenant="acme")

    # Another folder at the same path, whose name a tenant also uses.
    shutil.move(work, tmp_path / "blue")
    assert actions(lab.run("--json", "apply", write(work, [4, 5], name="green"), "--prune")) == {
        "s4": "set-up",
        "s5": "set-up",
    }
    # The first folder at another path. Its only service on `east` goes.
    (tmp_path / "blue/s1.toml").unlink()
    assert actions(lab.run("--json", "apply", tmp_path / "blue", "--prune")) == {"s1": "delete"}
    before = lab.generations()
    assert before.keys() == {"s0", "s2", "s3", "s4", "s5", "s130"}

    for folder, cause in (
        (write(tmp_path / "empty", name="blue"), "has no service file"),
        (tmp_path / "unnamed", "needs the folder's name"),
        (write(work / "part", [6], name=""), "only a part of green"),
    ):
        assert cause in lab.run("apply", folder, "--prune", status=2).errors
    stolen = lab.run("apply", write(work, [0], name="green"), status=1)
    assert "it belongs to the folder blue" in stolen.errors
    assert lab.generations() == before

    # One file is moved on purpose, and one that is applied from elsewhere leaves its folder.
    lab.run("apply", work / "s0.toml")
    lab.run("apply", write(tmp_path / "single", [4], name="") / "s4.toml")
    (work / "s4.toml").unlink()
    assert actions(lab.run("--json", "plan", work, "--prune")) == {"s6": "set-up"}


def test_a_head_that_is_down_is_named_and_stops_a_prune(lab, tmp_path):
    lab.run("apply", net := write(tmp_path, range(3)))
    (net / "s0.toml").unlink()
    (net / "s2.toml").unlink()
    before = lab.run("--json", "events", "s2").out
    assert '"kind": "set-up"' in before and '"source": "west"' in before
    lab.exec("west", "sigmgr", "stop")
    try:
        assert "needs every head to answer" in lab.run("apply", net, "--prune", status=1).errors
        listed = lab.run("service-list", status=1)
        assert "Asked north (192.0.2.11), east (192.0.2.12)." in listed.out and "s0" in listed.out
        assert ADDRESSES[2] in listed.errors
        assert ADDRESSES[2] in lab.run("service-show", "s2", status=1).errors
        assert lab.rules("s1") == "udp port 69"
    finally:
        lab.exec("west", "sigmgr", "start")
    assert lab.run("--json", "events", "s2").out.startswith(before)
    watched = lab.run("--json", "top").json["services"]
    assert sorted((each["service"], len(each["pms"])) for each in watched) == [
        (f"s{each}", 3) for each in range(3)
    ]


def test_a_name_at_two_heads_is_not_guessed(lab, tmp_path):
    lab.run("apply", write(tmp_path, a=service(0, name="twin"), b=service(1, name="twin")))
    for command in ("delete", "rollback", "service-show"):
        assert "choose with service-select" in lab.run(command, "twin", status=1).errors
    (tmp_path / "one.svc").write_text(f"service-select {ADDRESSES[1]} 50001\ndelete twin\n")
    lab.run("-k", tmp_path / "one.svc")
    assert "north > dc" in lab.run("service-show", "twin").out
    assert "there is no service 'twim'" in lab.run("delete", "twim", status=1).errors


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"b": service(3, source="src net 198.18.0.0/24")}, "overlaps"),
        (
            {"a": service(0) + nat("203.0.113.7"), "b": service(1) + nat("203.0.113.7")},
            "claimed by",
        ),
        ({f"a{e}": service(130 + e, more=ACME) for e in range(3)} | {"a": ""}, "max-services"),
        (
            {
                "a": service(0) + '[expect]\ndeny = "udp dst port 69"\n',
                "b": service(3, "tcp port 23", source="src host 198.18.0.9"),
            },
            "an expectation of that",
        ),
    ],
)
def test_services_that_fit_only_alone_change_nothing(lab, tmp_path, files, cause):
    files = {stem: text for stem, text in ({"a": service(0)} | files).items() if text}
    net, tenant = write(tmp_path, **files), "acme" if "a0" in files else None
    for stem in files:
        lab.run("plan", net / f"{stem}.toml", tenant=tenant)
    for command in ("plan", "apply"):
        assert cause in lab.run(command, net, status=1, tenant=tenant).errors
    assert lab.generations() == {}


def test_a_service_may_take_what_another_change_frees(lab, tmp_path):
    lab.run("apply", net := write(tmp_path, [0, 3]))
    write(net, s0=service(0, source="src net 198.18.9.0/24"), a=service(0, name="heir"))
    assert list(actions(lab.run("--json", "apply", net)).items()) == [
        ("s0", "update"),
        ("heir", "set-up"),
    ]
    write(net, s3=service(3, name="renamed"))
    assert "overlaps" in lab.run("plan", net, status=1).errors
    assert "the deletions come first" in lab.run("plan", net, "--prune").out
    lab.run("apply", net, "--prune")
    assert lab.generations().keys() == {"s0", "heir", "renamed"}


def test_a_failure_midway_says_what_was_applied(lab, tmp_path, monkeypatch):
    from svcmgrd.folders import syncing

    def rival_gets_in(*arguments):
        checked = judge(*arguments)
        with Client(settings=lab.folder("operator") / "svcmgrd.conf") as client:
            client.apply(lang.loads(service(1, name="rival")))
        return checked

    judge = syncing.check
    monkeypatch.setattr(syncing, "check", rival_gets_in)
    ended = lab.run("--json", "apply", net := write(tmp_path, range(3)), status=1)
    assert [each["outcome"] for each in ended.json["services"]] == ["done", "refused", "not-tried"]
    assert ended.errors.splitlines()[-3:] == [
        f"  {what}: {net}/s{number}.toml"
        for number, what in enumerate(("applied", "refused", "not tried"))
    ]
    assert lab.generations().keys() == {"s0", "rival"}


def mistaken(draw, turn):
    """A service with none, one or two mistakes, and the tenant that applies it."""
    is_tenants = turn // 10 % 2
    number = draw.randrange(140, 150) if is_tenants else draw.randrange(10, 20)
    name = draw.choice(("new", "new", "s130" if is_tenants else "s0"))
    head = {"s0": 0, "s130": 1}.get(name)
    text = service(number, name=name, head=head, more=ACME * is_tenants)
    own, nic = f"src net 198.18.{number}.0/24", draw.choice(("lan0", "wan0"))
    mistakes = (
        lambda: text.replace(f'"{nic} 10.1', '"eth9 10.1'),
        lambda: text.replace('"lan0 10.20', '"lan7 10.20'),
        lambda: text.replace("10.20.3.1", "10.20.3.9"),
        lambda: text.replace(
            own, draw.choice(("src net 198.18.0.0/24", "src net 198.18.130.0/24"))
        ),
        lambda: text.replace(
            own, draw.choice(("tcp", "src host 198.18.0.9", "src net 198.18.0.0/16"))
        ),
        lambda: (
            text
            + nat(draw.choice(("203.0.113.7", "203.0.113.8", "10.20.3.1"))) * ("NAT" not in text)
        ),
        lambda: (
            text
            + "".join(f'[pm.w{draw.getrandbits(40)}]\non = "dc"\ntype = "Wire"\n' for _ in range(5))
        ),
        lambda: text.replace("[platform.dc]", "[platform.elsewhere]").replace(
            '"dc"', '"elsewhere"'
        ),
        lambda: text + '[expect]\ndeny = "tcp dst port 23"\n' * ("expect" not in text),
    )
    in_turn = mistakes[turn % (len(mistakes) + 1) :][:1]
    for each in (*in_turn, *draw.sample(mistakes, draw.choice((0, 0, 0, 1)))):
        text = each()
    return text, "acme" if is_tenants else None


def traces(lab):
    """All that a request could leave behind."""
    found = {"events": lab.run("events").out, "services": lab.run("service-list").out}
    for node in (*HEADS, "dc"):
        pins = sorted(Path(setting(lab, node, "flowstream", "pin-dir")).rglob("*"))
        ports = lab.exec(node, "sysctl", "net.ipv4.ip_local_reserved_ports").stdout
        rows = [lab.stored(node, each) for each in ("services", "outcomes", "history")]
        keys = list((lab.folder(node) / "state").iterdir())
        found[node] = pins, ports, rows, keys, lab.exec(node, "ip", "-brief", "link").stdout
    return found | {"maps": kernel_entries(lab, "dc")}


@pytest.mark.parametrize("count", [40, pytest.param(600, marks=pytest.mark.long)])
def test_plan_refuses_exactly_when_apply_does(lab, tmp_path, count):
    standing = write(tmp_path / "standing", [0], name="", s1=service(1) + nat("203.0.113.7"))
    tenants = write(tmp_path / "acme", name="", s130=service(130, more=ACME))
    lab.run("apply", standing)
    lab.run("apply", tenants, tenant="acme")
    draw, file = random.Random(count), tmp_path / "new.toml"
    cases = [mistaken(draw, turn) for turn in range(count)] + [
        (service(9, more="encrypt = true"), None)
    ]

    def cause(command, text, tenant):
        file.write_text(text)
        ended = lab.run("--json", command, file, tenant=tenant, status=None)
        said = ended.json.get("refusal", ended.json.get("cause")) if ended.out else ended.errors
        assert bool(ended.status) == bool(said), ended
        return said

    def is_settled():
        return "PENDING" not in lab.run("service-list").out

    eventually(is_settled, PATIENCE)
    before = eventually(lambda: (now := traces(lab)) == traces(lab) and now, PATIENCE)
    planned = [cause("plan", *each) for each in cases]
    assert traces(lab) == before
    for case, foreseen in zip(cases[:-1], planned, strict=False):
        assert cause("apply", *case).replace(" at 192.0.2.20 port 50002", "") == foreseen, case[0]
        if not foreseen and 'service = "new"' in case[0]:
            lab.run("delete", "new")
        elif not foreseen:
            lab.run("apply", tenants if case[1] else standing, tenant=case[1])
        eventually(is_settled, PATIENCE)
    assert planned[-1] == "" and 3 < planned.count("") < count / 2
    for kind in ("no NIC", "10.20.3.9", "overlaps", "claim", "max-pms"):
        assert any(kind in each for each in planned), (kind, planned)


@contextlib.contextmanager
def jump_host(lab):
    """The server passes connections on to the head, so the client reaches it through service 0."""

    def relay():
        pairs = {}
        while not ended.is_set():
            for each in select.select([listener, *pairs], [], [], 0.05)[0]:
                with contextlib.suppress(OSError, KeyError):
                    if each is listener:
                        near, far = listener.accept()[0], lab.socket("operator")
                        pairs |= {near: far, far: near}
                        far.connect((ADDRESSES[0], 50001))
                    elif data := each.recv(65536):
                        pairs[each].sendall(data)
                    else:
                        pairs.pop(pairs.pop(each)).close()
        for each in (listener, *pairs):
            each.close()

    listener, ended = lab.socket("server"), threading.Event()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((SERVER, 50022))
    listener.listen()
    (thread := threading.Thread(target=relay)).start()
    try:
        yield f'api = "{SERVER}:50022"\ntimeout = 2'
    finally:
        ended.set()
        thread.join()


@pytest.mark.parametrize(
    "disturbance", [None, "restart", pytest.param("reboot", marks=pytest.mark.long)]
)
def test_a_rule_that_cuts_the_operator_off_goes_back(lab, tmp_path, disturbance):
    lab.run("apply", write(tmp_path, [0], name=""))
    with jump_host(lab) as through:
        file = write(tmp_path, name="", s0=service(0, "tcp port 50022", more=through)) / "s0.toml"

        def cuts_off():
            ended = lab.run("apply", file, "--confirm", 5, node="client", status=None)
            return "no reply" in ended.errors and "pm guard" in lab.run("history", "s0").out

        before = lab.generations()["s0"]
        # On a busy machine the two seconds may be over before the head has heard the request.
        eventually(lambda: cuts_off() and lab.generations()["s0"] > before, PATIENCE)
        if disturbance == "restart":
            os.kill(lab.pids("north")["signald"], signal.SIGKILL)
        elif disturbance:
            lab.reboot("north")
        eventually(lambda: lab.run("plan", file, node="client", status=None).status == 0, PATIENCE)
    assert lab.rules("s0") == "udp port 69"
    assert f"not confirmed: back to generation {before}" in lab.run("history", "s0").out
    assert "rolled-back" in lab.run("events", "s0").out.splitlines()[-1] or disturbance
    assert "too late" in lab.run("confirm", "s0", status=1).errors


def test_a_folder_is_confirmed_as_a_whole(lab, tmp_path):
    net = write(tmp_path, [0, 1])
    assert f"unless you run: svcmgrd confirm {net}" in lab.run("apply", net, "--confirm=600").out
    assert "CONFIRM BY" in lab.run("service-list").out
    assert (
        "not confirmed yet" in lab.run("pm-write", "s0", "guard", "rules", "tcp", status=1).errors
    )
    write(net, s1=service(1, "tcp"))
    assert "nothing was confirmed" in lab.run("confirm", net, status=1).errors
    assert "confirm: 2 confirmed" in lab.run("confirm", write(net, [1])).out
    assert "CONFIRM BY" not in lab.run("service-list").out


def test_sets_go_back_unless_the_file_leaves_them_alone(lab, tmp_path):
    def with_list(third):
        entries = (f"10.{third}.{each // 100}.{2 * (each % 100)}" for each in range(3000))
        (tmp_path / "list").write_text("\n".join(entries))
        sets = '[set]\nstated = { file = "list" }\nfed = {}\n'
        return write(tmp_path, name="", s0=service(0, "dst @stated, dst @fed") + sets) / "s0.toml"

    lab.run("apply", with_list(1))
    lab.run("apply", with_list(2))
    lab.run("set-add", "s0", "fed", "198.19.0.9")
    assert "the last: " in lab.run("history", "s0").out
    lab.exec("north", "sigmgr", "restart")

    def as_a_program():
        with Client(settings=lab.folder("operator") / "svcmgrd.conf") as client:
            client.rollback("s0")
            assert client.history("s0")[-1].note.what.startswith("rollback")
            assert client.set_show("s0", "stated")[0] == "10.1.0.0"
            assert client.set_show("s0", "fed") == ["198.19.0.9"]
            (answer,) = check.explain(client.service("s0").fpr, "tcp 198.18.0.2:1 > 10.1.0.2:80")
            assert answer.pm == "guard"
            with pytest.raises(Refused, match="overlaps"):
                client.dry_run(lang.loads(service(0, name="rival")))

    lab.call("operator", as_a_program)


def test_tab_completes_what_runs(lab, tmp_path):
    text = service(1, "dst @blocked", name="shop") + "[set]\nblocked = {}\n"
    lab.run("apply", write(tmp_path, [0], shop=text))
    command = ["exec", lab.name, "operator", "svcmgrd"]
    with pexpect.spawn(FLOWLAB, command, encoding="utf-8", timeout=PATIENCE) as prompt:
        for keys, answer in (
            ("pm-read sh\tgu\thi\t", "0 0 deny dst @blocked"),
            ("set-show sh\tbl\t", "# blocked, version 1"),
            (f"plan {tmp_path}/shop.toml --e\t", "No changes"),
            ("service-list", "Asked north"),
            ("pm-read s0\tgu\tconf\t", "udp port 69"),
        ):
            prompt.expect_exact("svcmgrd> ")
            prompt.sendline(keys)
            prompt.expect_exact(answer)


@pytest.mark.long
def test_a_folder_goes_on_with_the_promoted_replica_of_a_dead_head(tmp_path):
    def with_rule(name, rule):
        text = PAIR.replace('"office"', f'"{name}"\nfilter = "src net 198.18.{len(name)}.0/24"')
        return f"timeout = 3\n{text}".replace("icmp or icmp6", rule)

    net = write(tmp_path, name="", a=with_rule("a", "icmp"), bb=with_rule("bb", "icmp"))
    (net / "flowsig.toml").write_text('name = "prod"\nheads = ["192.0.2.11", "192.0.2.12"]')
    with Estate(net) as lab:
        lab.run("apply", net)
        lab.run("apply", write(net, name="", a=with_rule("a", "udp")))
        lab.exec("left", "sigmgr", "stop", "--flush")
        assert "192.0.2.11" in lab.run("plan", net, status=1).errors
        eventually(
            lambda: not lab.exec("right", "sigmgr", "promote", check=False).returncode, PATIENCE
        )
        lab.run("plan", net, "--exit-code")

        (net / "bb.toml").unlink()
        write(net, name="", a=with_rule("a", "tcp"))
        assert "every head" in lab.run("apply", net, "--prune", status=1).errors
        (net / "flowsig.toml").write_text('name = "prod"\nheads = "192.0.2.12"')
        assert actions(lab.run("--json", "apply", net, "--prune")) == {
            "a": "update",
            "bb": "delete",
        }
        lab.exec("operator", "svcmgrd", "rollback", "a", 1, cwd=net)
        assert "allow icmp" in lab.exec("right", "svcmgrd", "pm-read", "a", "wall", "config").stdout

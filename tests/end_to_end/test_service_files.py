"""Service files against real platforms."""

import socket

import pytest

from flowsig.lang.export import export_file
from tests.end_to_end.probes import EXAMPLES, PATIENCE, SERVERS, family, listen, svcmgrd
from tests.end_to_end.steady import Steady
from tests.lab import Lab

FILE = EXAMPLES / "three-platforms.toml"
OFFICE = FILE.read_text()


@pytest.fixture(scope="module")
def lab():
    with Lab(FILE) as lab:
        yield lab


def run(lab, *lines, check=True):
    return svcmgrd(lab, text="\n".join(lines), check=check)


def fates(lab, ports):
    """For each family and port: whether TCP connects, and the TTL of a datagram that arrives."""
    tries = {}
    for address, port in ((address, port) for address in SERVERS for port in ports):
        stream, datagram = listen(lab, address, port), listen(lab, address, port, socket.SOCK_DGRAM)
        if family(address) == socket.AF_INET:
            datagram.setsockopt(socket.IPPROTO_IP, 12, 1)  # IP_RECVTTL
        else:
            datagram.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVHOPLIMIT, 1)
        caller = lab.socket("client", family(address), timeout=0)
        caller.connect_ex((address, port))
        lab.socket("client", family(address), socket.SOCK_DGRAM).sendto(b"x", (address, port))
        tries[address, port] = stream, datagram, caller

    def outcome(receiver, wait, receive):
        with receiver:
            receiver.settimeout(wait)
            try:
                return receive(receiver)
            except OSError:
                return None

    found = {}
    for (address, port), (stream, datagram, caller) in reversed(tries.items()):
        # The last port is open and is waited for first. All others have had their time by then.
        wait = 5 if port == ports[-1] else PATIENCE / 5
        connects = outcome(stream, wait, lambda each: each.accept()[0].close() or True)
        ttl = outcome(datagram, wait, lambda each: each.recvmsg(9, 99)[1][0][2][0])
        found[address, port] = bool(connects), ttl
        caller.close()
    return found


def assert_fares_alike(lab, commands, file, service, mirror, expected):
    for source in (commands, file):
        assert [each["outcome"] for each in svcmgrd(lab, "-k", source)] == ["done"]
        found = fates(lab, list(expected))
        assert found == {(to, port): fate for to in SERVERS for port, fate in expected.items()}
        copied, planned, applied, deleted = run(
            lab,
            f"pm-capture {service} {mirror} /dev/null",
            *(f"{command} {file}" for command in ("plan", "apply", "delete")),
        )
        assert copied["packets"] == len(SERVERS) and planned["differences"] == []
        assert (applied["outcome"], deleted["outcome"]) == ("unchanged", "done")


def test_packets_fare_as_with_the_command_file(lab):
    expected = {23: (False, 61), 69: (True, None), 514: (True, 61), 5432: (False, 61)}
    commands = EXAMPLES / "three-platforms.svc"
    assert_fares_alike(lab, commands, FILE, "office", "tap", expected | {80: (True, 61)})


@pytest.mark.long
def test_the_papers_example_fares_alike_once_exported(shared_inputs, tmp_path):
    file = tmp_path / "paper.toml"
    file.write_text(export_file(shared_inputs / "three-platforms.svc"))
    expected = {8080: (False, 61), 4600: (True, None), 10000: (True, 61), 80: (True, 61)}
    with Lab(file) as own:
        commands = shared_inputs / "three-platforms-setup.svc"
        assert_fares_alike(own, commands, file, "1", "mirror2", expected)


def test_apply_is_hitless_and_unchanged_pms_keep_their_state(lab, tmp_path):
    wider = OFFICE.replace("5432,", "5432, deny tcp dst port 8080,")
    longer = OFFICE.replace(
        "[pm]\n", '[pm]\nfirst = { on = "core", type = "Mirror", config = "tcp" }\n'
    )
    for number, text in enumerate((wider, longer)):
        (tmp_path / f"{number}.toml").write_text(text)
    applies = [f"apply {each}" for each in 3 * [*sorted(tmp_path.iterdir()), FILE]]
    # From the command file, whose ports and connections have other names.
    svcmgrd(lab, "-k", EXAMPLES / "three-platforms.svc")
    assert fates(lab, [23, 80])[SERVERS[0], 23][0] is False
    hits = "pm-read office guard hits"
    with Steady(lab, tcp_port=81) as traffic:
        before, *applied, after = run(lab, hits, *applies, hits)
    traffic.assert_flawless()
    assert [each["outcome"] for each in applied] == 9 * ["done"]
    denied = [each["text"].splitlines()[0] for each in (before, after)]
    assert denied[0] == denied[1] and int(denied[0].split()[0]) >= 2
    svcmgrd(lab, "delete", FILE)


def test_plan_shows_the_change_and_apply_is_refused_after_another(lab, tmp_path):
    (file := tmp_path / "new.toml").write_text(OFFICE.replace("5432,", "5432, deny udp,"))
    first, applied = run(lab, f"plan {FILE}", f"apply {FILE} 0")
    assert first["generation"] == 0 and {each["sign"] for each in first["differences"]} == {"+"}
    shown = lab.exec("operator", "svcmgrd", "plan", file).stdout
    assert f"at generation {applied['generation']}\n" in shown
    assert "~ pm gate\n      deny tcp dst port 5432\n    + deny udp\n" in shown
    assert "these no longer get through: IPv4 udp" in shown and "1 to change" in shown

    written, exported, late = run(
        lab,
        "pm-write office guard rules tcp port 22",
        "export office",
        f"apply {file} {applied['generation']}",
        check=False,
    )
    assert late["outcome"] == "refused" and f"generation {written['generation']};" in late["cause"]
    assert 'rules = "tcp port 22"' in exported["text"]

    file.write_text(exported["text"] + '[expect]\nallow = "tcp dst port 22"')
    done = lab.exec("operator", "svcmgrd", "plan", file, check=False)
    assert done.returncode == 1 and "dropped by PM guard on edge" in done.stdout
    piped = lab.exec("operator", "svcmgrd", "apply", "-", input=exported["text"])
    assert "is unchanged" in piped.stdout
    svcmgrd(lab, "delete", FILE)

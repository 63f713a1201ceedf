"""A BRAS's passwords let subscribers in, and are neither stored nor shown."""

import socket
import time

import pytest
from msgspec.structs import replace

from flowsig.middleboxes import catalogue
from flowsig.middleboxes.bras import passwords
from flowsig.nslp import uni
from signald.protocol.head.commit import DRAIN_SECONDS
from tests.end_to_end import first_format
from tests.end_to_end.probes import eventually
from tests.middleboxes.subscriber import Subscriber
from tests.middleboxes.test_lab import EVERY_PROTOCOL, HEAD, LONG, NAMES, WIRE_NIC, WIRED, Site
from tests.pm.engines import pm_of

SETTINGS = f"ADDRESS 10.77.0.129, POOL 10.77.0.128/25, GATEWAY {WIRED['server']}"
SECRET = "open sesame"
CONFIG = f"{SETTINGS}, USER alice '{SECRET}'"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        site.sigmgr = lambda node, *words: site.exec(node, "sigmgr", *words)
        yield site


def logs_in(site, password):
    shown = uni.ShowRequest(service="site")
    eventually(lambda: site.ask(shown).services[0].state is uni.State.ACTIVE, LONG)
    with site.socket("client", socket.AF_PACKET, socket.SOCK_RAW, timeout=LONG) as line:
        line.bind((WIRE_NIC["client"], EVERY_PROTOCOL))

        def exchange(frame, count):
            frames = []
            line.send(frame)
            while len(frames) < count:
                frame, (_, protocol, kind, *_) = line.recvfrom(2000)
                is_answer = protocol in (0x8863, 0x8864) and kind != socket.PACKET_OUTGOING
                frames += [frame] * is_answer
            return frames

        alice = Subscriber(exchange)
        alice.discover()
        alice.link()
        return alice.log_in(b"alice", password.encode())


def svcmgrd(site, *words, **options):
    done = site.exec("operator", "svcmgrd", *words, **options)
    return done.stdout + done.stderr


def shown(site):
    commands = f"service-show site {HEAD} 50001\nexport site\npm-read site bras config\n"
    return svcmgrd(site, "--json", "-k", "-", input=commands)


def stored(site):
    site.sigmgr("gateway", "restart")
    files = (path for name in ("state", "log") for path in site.folder("gateway").glob(f"{name}/*"))
    return b"".join(path.read_bytes() for path in files if path.is_file()).decode("latin-1")


def test_only_a_hash_is_kept(site):
    site.set_up("bras", CONFIG)
    assert SECRET not in shown(site) + stored(site)
    hashed = site.read("config").split()[-1]
    assert logs_in(site, SECRET) and not logs_in(site, "open") and not logs_in(site, hashed)

    exported = svcmgrd(site, "export", "site")
    written = exported.replace(f"HASHED_USER alice {hashed}", f"USER alice '{SECRET}'")
    for text in (exported, written):
        assert "No changes" in svcmgrd(site, "plan", "-", input=text)
    planned = svcmgrd(site, "plan", "-", input=written.replace(SECRET, "another one"))
    assert "1 to change" in planned and "another one" not in planned

    site.write("users", "alice second-word")
    assert "second-word" not in shown(site) + stored(site)
    assert logs_in(site, "second-word") and not logs_in(site, SECRET)
    with pytest.raises(AssertionError, match="'alice' is given more than once"):
        site.write("users", "alice one, alice two")


@pytest.mark.long
def test_one_that_was_stored_in_clear_works_until_an_update_hashes_it(site):
    def in_clear(generation):
        (fpro,) = generation.fpr.fpros
        fprs.append(
            generation.fpr.with_fpro(0, replace(fpro, pms=(replace(fpro.pms[0], config=CONFIG),)))
        )
        return replace(generation, fpr=fprs[-1])

    fprs = []
    site.set_up("bras", CONFIG)
    first_format.rewrite(site, "gateway", in_clear)
    site.reboot("gateway")
    assert logs_in(site, SECRET)
    assert "alice *" in shown(site) and SECRET not in shown(site)
    assert site.ask(uni.SetupRequest(**NAMES, fpr=fprs[-1])).outcome is uni.Outcome.DONE
    assert logs_in(site, SECRET)
    site.ask(uni.SetupRequest(**NAMES, fpr=fprs[-1]))

    def is_gone():
        # The earlier generation stays on record until it has drained, which a restart begins anew.
        time.sleep(2 * DRAIN_SECONDS)
        return SECRET not in stored(site)

    eventually(is_gone, LONG)


@pytest.mark.parametrize(
    "line",
    [
        "user bob sesame",
        "USER bob open,sesame",
        "USER bob open sesame",
        'USER bob "sesame',
        "USER bob \u201csesame\u201d",
        "USER bob open#sesame",
        "USER bob open//sesame",
    ],
)
def test_a_mistyped_password_is_refused_and_not_repeated(site, line):
    with pytest.raises(AssertionError, match=r"PM .*(line|quote|one word)") as refused:
        site.set_up("bras", f"{SETTINGS}\n{line}")
    assert "sesame" not in str(refused.value).split("PM ")[-1]


def test_a_password_in_quotes_may_hold_what_starts_a_comment():
    config = f"{SETTINGS} # USER a b#c\nUSER bob 'a#b'# one\nUSER eve c # it's two"
    assert passwords.cut_short(config) == ""
    with pytest.raises(catalogue.PmError, match="line 2: a comment"):
        catalogue.edited(pm_of("BRAS", config), "users", "bob a\neve open#sesame")

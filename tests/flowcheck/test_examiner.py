"""The processes that check for a daemon: what one tenant, or one fault, can do to the rest."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from flowsig.check.worker.pool import Case, CheckPool, Ruling, _of_death
from flowsig.lang import survey
from flowsig.nslp.model import Demand, Expected

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
LONG = 60


def case(denied, file="one-firewall.svc", **marks):
    fpr = survey(EXAMPLES / file).fprs[-1]
    return Case(replace(fpr, expectations=(Expected(Demand.DENY, denied, **marks),)))


def test_a_check_that_hangs_or_dies_fails_its_own_request_alone():
    async def scenario(check_pool):
        holds = case("udp")
        assert await check_pool.rule("a", holds, LONG) == Ruling(proved=(0,))
        (stalled,) = check_pool._idle
        stalled.send_signal(signal.SIGSTOP)
        first, second = (asyncio.create_task(check_pool.rule("a", holds, LONG)) for _ in range(2))
        assert (
            "time ran out" in (await asyncio.create_task(check_pool.rule("a", holds, 0.05))).refusal
        )
        assert ":80" in (await check_pool.rule("b", case("tcp dst port 80"), LONG)).refusal
        assert not first.done() and not second.done()
        stalled.kill()
        assert "was ended by signal 9" in (await first).refusal
        assert await second == Ruling(proved=(0,))

        (stalled,) = check_pool._idle
        stalled.send_signal(signal.SIGSTOP)
        assert "time ran out" in (await check_pool.rule("a", holds, 0.05)).refusal
        assert await stalled.wait() == -signal.SIGKILL

    asyncio.run(scenario(CheckPool()))


def test_one_that_takes_too_long_cannot_tell():
    code = "from flowsig.check.worker import main as a; a.MAX_SECONDS = 0.001; a.main()"
    asked = msgspec.json.encode(case("udp"))
    done = subprocess.run([sys.executable, "-c", code], input=asked, capture_output=True)
    assert "cannot be proved" in _of_death(case("udp"), done.stderr, done.returncode).refusal
    ruling = _of_death(case("udp", best_effort=True), done.stderr, done.returncode)
    assert not ruling.refusal and ruling.remarks[0].text.startswith("cannot tell")

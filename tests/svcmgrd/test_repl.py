from pathlib import Path

import pexpect
import pytest

from flowsig.fpr.describe import defaults
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Pm
from svcmgrd.output import help
from svcmgrd.session import new_interpreter
from tests.end_to_end.probes import eventually

PROMPT = "svcmgrd> "


@pytest.fixture
def start(svcmgrd):
    children = []

    def spawn(**env):
        child = pexpect.spawn(
            svcmgrd.program, env=svcmgrd.env | env, cwd=svcmgrd.folder, encoding="utf-8", timeout=20
        )
        children.append(child)
        child.expect_exact(PROMPT)
        return child

    yield spawn
    for child in children:
        child.close(force=True)


def enter(child, keys):
    child.sendline(keys)
    child.expect_exact("\n")
    child.expect_exact(PROMPT)
    return child.before


def interrupt(child):
    """Python's readline notices a signal only while it waits for a key, not while it echoes one."""
    status = Path(f"/proc/{child.pid}/status")
    eventually(lambda: "State:\tS" in status.read_text())
    child.sendintr()


def test_completion_errors_and_history(start):
    child = start()
    enter(child, "platform-a\tnorth 192.0.2.1 50002")
    assert "Platform north, at 192.0.2.1" in enter(child, "platform-s\tno\t")
    assert "\x1b[31munknown platform 'nort'; did you mean 'north'?" in enter(
        child, "platform-del nort"
    )
    assert "fpr-build FPR PLATFORM..." in enter(child, "help fpr-build")
    child.sendeof()
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == 0

    child = start(NO_COLOR="1")
    shown = enter(child, "\x10\x10")  # Ctrl-P: two lines back, into the last session
    assert "unknown platform 'nort'" in shown
    assert "\x1b[31m" not in shown
    child.sendline("quit")
    child.expect(pexpect.EOF)


def test_ctrl_c_cancels_a_line_or_a_wait(start, svcmgrd, example, head):
    (svcmgrd.folder / "a.svc").write_text(example)
    child = start()
    child.send("fpr-create half")
    child.expect_exact("half")
    interrupt(child)
    child.expect_exact(PROMPT)
    assert "none is defined" in enter(child, "fpr-show")

    reply, head.reply = head.reply, None
    child.sendline("service-processing a.svc")
    assert head.heard.wait(20)
    interrupt(child)
    child.expect("outcome unknown .* interrupted; to find out, run: service-show office")
    child.expect_exact(PROMPT)

    head.reply = reply
    assert "set up in" in enter(child, f"ssreq-send up again 127.0.0.1 {head.port} 5")
    assert "a capture is binary" in enter(child, "pm-capture office tap -")


@pytest.mark.parametrize("name", catalogue.TYPES)
def test_help_explains_each_pm_type_with_an_example_that_runs(name):
    example = help.PM_TYPES[name][1]
    catalogue.check(Pm("pm", name, defaults.ports("pm", ["in"], ["out"]), example))
    (planned,) = new_interpreter().run_line(f"help {name.lower()}")
    assert planned.step.command == name and example in help.text_of(name)

import re
import subprocess
import sys
from pathlib import Path

import pytest

from flowsig.lang import survey
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Pm

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("kind", "config", "lines"),
    [
        ("Firewall", "http port 8080", ["deny http port 8080", "allow all"]),
        ("Firewall", "STATEFUL false, allow tcp", ["allow tcp", "deny all"]),
        ("Firewall", "deny tcp, allow all", ["deny tcp", "allow all"]),
        ("Firewall", "", ["allow all"]),
        ("Mirror", "udp  port 10000", ["copy udp port 10000", "pass all"]),
        ("Mirror", "", ["copy all", "pass all"]),
        ("SimpleQueue", "8012", ["pass all; ahead of a shaper, hold up to 8012 packets"]),
    ],
)
def test_the_rules_in_force(kind, config, lines):
    assert catalogue.describe(Pm("pm", kind, config=config)) == lines


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("firewall", "", "did you mean 'Firewall'"),
        ("Transcoder", "", "the types are BRAS, Bridge, Click"),
        ("Firewall", "tcp port 70000", "70000"),
        ("Mirror", "udp prot 1", "'prot'"),
        ("SimpleQueue", "0", "a number of packets, not '0'"),
        ("SimpleQueue", "many", "a number of packets, not 'many'"),
    ],
)
def test_a_bad_pm_names_the_cause(kind, config, cause):
    with pytest.raises(catalogue.PmError, match=cause):
        catalogue.check(Pm("pm", kind, config=config))


def test_it_loads_no_back_end():
    probe = "import sys, flowsig.middleboxes.catalogue; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert not {"ctypes", "flowsig.bpf.asm", "flowsig.compiler.ir.builder"} & set(loaded)


def test_every_type_has_a_page_and_an_example():
    index, examples = (ROOT / "docs/pms.md").read_text(), (ROOT / "examples").rglob("*.svc")
    pages = dict(re.findall(r"\[(\w+)\]\((pms/\w+\.md)\)", index))
    assert sorted(pages) == sorted(catalogue.TYPES)
    assert all((ROOT / "docs" / each).is_file() for each in pages.values())
    routes = (fpr for each in examples for fpr in survey(each).fprs)
    pms = {pm.type: pm for fpr in routes for fpro in fpr.fpros for pm in fpro.pms}
    assert sorted(pms) == sorted(catalogue.TYPES)
    for pm in pms.values():
        assert catalogue.describe(pm)

"""Graphs, the reading of counters, the dashboard and what is generated."""

import json
import re
import subprocess
from itertools import combinations
from xml.etree import ElementTree

import pytest

from flowsig.check.model.from_fpr import Service, network_of
from flowsig.fpr import counters, draw
from flowsig.lang import survey
from flowsig.runtime.metrics import METRICS
from flowsig.symbolic.context import Exit
from tests.monitoring import reference

EXAMPLES = reference.ROOT / "examples"


def fpr_of(name):
    return survey(EXAMPLES / name).fprs[-1]


@pytest.mark.parametrize("path", reference.files())
def test_what_is_generated_is_current(path):
    assert path.read_text() == reference.files()[path], "run python -m tests.monitoring.reference"


def test_a_graph_as_text():
    lines = draw.as_text(fpr_of("one-firewall.svc"))
    assert lines[1] == "  (outside: eth0 10.20.0.1) -> [web: Firewall] -> (inside: eth1 10.20.1.1)"
    lines = draw.as_text(fpr_of("standby.svc"))
    assert "    || tunnel from edge-out to core-in" in lines
    assert "spare (192.0.2.14), standby for core" in lines


@pytest.mark.parametrize("name", ["standby.svc", "reroute.svc", "pms/router.svc"])
def test_no_two_boxes_of_a_graph_overlap(name):
    fpr = fpr_of(name)
    svg = ElementTree.fromstring(draw.as_svg(fpr))
    boxes = [
        [float(each.get(key)) for key in ("x", "y", "width", "height")]
        for each in svg
        if each.get("class") in ("pm", "interface")
    ]
    fpros = [*fpr.fpros, *(each.fpro for each in fpr.standbys)]
    assert len(boxes) == sum(len(each.pms) + len(each.interfaces) for each in fpros)
    for a, b in combinations(boxes, 2):
        assert any(a[n] + a[n + 2] < b[n] or b[n] + b[n + 2] < a[n] for n in (0, 1))
    assert max(x + width for x, _, width, _ in boxes) < float(svg.get("width"))


def test_the_drops_are_the_counters_under_which_the_code_drops():
    dropping, counted = set(), set()
    for path in sorted(EXAMPLES.glob("pms/*.svc")):
        for box in network_of([Service(fpr_of(path))]).boxes:
            kind, endings = box.module.pm.type, box.code.endings if box.kind == "PM" else ()
            dropping |= {(kind, e.counter) for e in endings if e.exit is Exit.DROPPED}
            counted |= {(kind, name) for name in box.module.counters if box.kind == "PM"}
    assert [each for each in dropping & counted if not counters.is_drop(*each)] == []
    sources = "".join(path.read_text() for path in reference.ROOT.glob("flowsig/click/**/*.py"))
    for name in set(re.findall(r'\.count\("([a-z-]+)"\)', sources)) - {"full"}:
        assert not counters.is_drop("", name), name


def test_the_dashboard_asks_for_what_exists(tmp_path):
    board = json.loads((reference.ROOT / "etc/grafana-dashboard.json").read_text())
    targets = [target for panel in board["panels"] for target in panel["targets"]]
    known = {each.name: {*each.labels, "instance", "job"} for each in METRICS}
    for each in METRICS:
        if each.kind == "histogram":
            known[f"{each.name}_bucket"] = known.pop(each.name) | {"le"}
    for target in targets:
        query = target["expr"]
        (name,) = re.findall(r"flowsig_\w+", query)
        used = re.findall(r'(\w+)=~?"', query) + re.findall(r"{{(\w+)}}", target["legendFormat"])
        used += re.findall(r"\w+", " ".join(re.findall(r"(?:by|group_left) \((.*?)\)", query)))
        assert set(used) <= known[name], query
    for variable in board["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert label in known[name]
    queries = (each["expr"].replace("$__rate_interval", "1m") for each in targets)
    rules = [{"record": f"query{n}", "expr": each} for n, each in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules"], check=True)

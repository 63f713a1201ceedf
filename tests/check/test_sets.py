"""The checker, `why`, `plan` and `export` know what sets hold."""

import pytest
from msgspec.structs import replace

from flowsig.check import changes, run, why
from flowsig.check.findings import Check, Verdict
from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.model.network import BuildError
from flowsig.check.worker.main import rule
from flowsig.check.worker.pool import Case, Nesting
from flowsig.fpr.describe.diff import of_sets
from flowsig.fpr.sets import named
from flowsig.lang.errors import CommandError
from flowsig.lang.export import export_file
from flowsig.lang.service_file import reading
from flowsig.pattern.lists import of_entries
from flowsig.symbolic import sets as symbolic_sets

FILE = """
service = "s"
[platform]
edge = {{ address = "192.0.2.11", in = "lan0 10.10.0.1", out = "wan0 10.10.1.1" }}
[set]
{sets}
[pm]
wall = {{ type = "Firewall", rules = "{rules}" }}
[expect]
{expect}
"""
SETS = 'Bad = ["198.19.1.0/24", "198.19.3.7", "fd00:19::/64"]\nweb = [80, "https"]\nlater = {}'
RULES = "deny dst @Bad, deny dst @later, deny tcp and not dst port @web, allow all"


def route(expect="", sets=SETS, rules=RULES):
    text = FILE.format(sets=sets, rules=rules, expect=expect)
    return reading.wanted(text, "s.toml").step.request.fpr


def verdicts(fpr, check=Check.EXPECT):
    return [each.verdict for each in run.examine([Service(fpr)], {check})]


def test_expectations_are_judged_by_the_entries():
    holding = """
    deny = ["dst @Bad", "dst 198.19.1.128/25", "dst fd00:19::5", "tcp dst port 81", "dst @later"]
    allow = "tcp dst port @web and dst 198.19.3.8"
    """
    assert verdicts(route(holding)) == [Verdict.HOLDS] * 6
    broken = 'deny = ["dst 198.19.3.6/31", "dst port @web"]\nallow = "udp and dst 198.19.3.0/24"'
    assert verdicts(route(broken)) == [Verdict.VIOLATED] * 3


MANY = [f"11.{n >> 8}.{n & 255}.1" for n in range(600)]


def with_large(expect, **entries):
    fpr = route(expect, "a = {}\nb = {}", "deny dst @a, allow all")
    return replace(fpr, sets=tuple(named(name, of_entries(e)) for name, e in entries.items()))


def test_large_sets_are_looked_into_where_it_matters(monkeypatch):
    expect = """
    deny = ["dst @a", "dst 11.1.7.1", "dst 11.1.7.2", "src @a", "dst @b"]
    allow = "udp and dst 11.1.7.128/25"
    """
    fpr = with_large(expect, a=MANY, b=MANY[1:])
    holds, violated = Verdict.HOLDS, Verdict.VIOLATED
    assert verdicts(fpr) == [holds, holds, violated, violated, holds, holds]
    # Only all entries tell that one set lies within another. A guess must not pass for a violation.
    monkeypatch.setattr(symbolic_sets, "MAX_EXACT_BOUNDS", 1001)
    fpr = with_large(expect, a=MANY, b=MANY[::2] + MANY[1:500:2])
    assert verdicts(fpr) == [holds, holds, violated, violated, Verdict.UNKNOWN, holds]


def test_a_plan_names_what_one_more_entry_changes():
    old, new = (with_large("", a=each, b=[]) for each in (MANY, [*MANY, "12.0.0.9"]))
    (found,) = run.examine([Service(new)], {Check.UPDATE}, before=network_of([Service(old)]))
    assert "these no longer get through" in found.summary and "dst 12.0.0.9" in found.summary


def test_a_rule_on_an_empty_set_is_not_dead():
    assert Verdict.VIOLATED not in verdicts(route(), Check.RULES)


@pytest.mark.parametrize(
    ("packet", "summary"),
    [
        ("udp dst 198.19.3.7", "rule 1: deny dst @Bad"),
        ("dst @Bad", "rule 1"),
        ("443", "Gets through"),
    ],
)
def test_why(packet, summary):
    (answer,) = why.explain(route(), packet)
    assert summary in answer.summary


def test_a_change_of_a_set_needs_a_new_proof():
    before, after = (
        route('deny = "dst 10.0.0.1"', f'b = "{e}"', "dst @b") for e in ("10.0.0.1", "::1")
    )
    assert changes.unaffected(before, before) and not changes.unaffected(after, before)
    assert [(e.sign, e.name, e.details) for e in of_sets(before.sets, after.sets)] == [
        ("~", "b", (("-", "10.0.0.1"), ("+", "::1")))
    ]


def test_a_wider_services_expectation_means_its_own_set():
    wide, narrow = route('deny = "dst @Bad"'), route("", 'Bad = "198.19.1.0/24"', "dst @Bad")
    nesting = Nesting("that", wide.expectations, None, wide.sets)
    assert "that is violated" in rule(Case(narrow, nestings=(nesting,))).refusal
    assert not rule(Case(route(), nestings=(nesting,))).refusal


def test_mistakes_are_named():
    with pytest.raises(
        CommandError, match=r"s.toml:\d+: PM 'wall': there is no set 'bad'; did you"
    ):
        route(rules="dst @bad")
    with pytest.raises(CommandError, match=r"s.toml:7: set 'a': '1.2.3' is no address"):
        route(sets='a = ["::1",\n"1.2.3"]')
    with pytest.raises(BuildError, match="'web' holds ports, but is used for addresses"):
        verdicts(route(rules="dst @web"))


def test_export_keeps_sets(tmp_path):
    (path := tmp_path / "s.toml").write_text(
        FILE.format(sets=SETS + '\n"a.b" = { file = "list" }', rules=RULES, expect="")
    )
    (tmp_path / "list").write_text("\n".join(f"10.{n // 99}.{n % 99}.1" for n in range(999)))
    again = reading.wanted(export_file(path), "again").step.request.fpr
    assert again.sets == reading.wanted(path.read_text(), str(path)).step.request.fpr.sets
    assert again.sets[-1].digest and again.sets[2].is_kept


def test_a_reroute_takes_a_set():
    reroute = 'reroute = { match = "dst @Bad", by = "edge-out2" }'
    out = f'[{{ nic = "wan0", address = "10.10.1.1", {reroute} }}, "wan1 10.10.2.1"]'
    text = FILE.format(sets=SETS, rules="tcp port 23", expect="").replace('"wan0 10.10.1.1"', out)
    fpr = reading.wanted(text, "s.toml").step.request.fpr
    summaries = [why.explain(fpr, f"udp dst 198.19.3.{n}")[0].summary for n in (7, 8)]
    assert ["edge-out2" in each for each in summaries] == [True, False]

"""flowcheck's command line. It imports little, so that --help is quick."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from flowsig.runtime import cli

_EPILOG = """\
checks:
  expect     the expectations: fpr-expect, --allow, --deny, --connect and --keep
  reach      what reaches where          loops      packets that go round for ever
  fields     which fields stay the same  tcp        whether a connection can be made
  isolation  between tenants             rules      rules that can never match
  update     what an update changes

examples:
  flowcheck examples/one-firewall.svc --deny 'tcp dst port 22' --keep src,dst all
  flowcheck examples/one-firewall.svc --trace 'tcp dst port 8080'
  flowcheck new.svc --against old.svc --pcap found
  flowcheck examples/flowcheck/nat.click --only tcp

exit status: 0 all holds, 1 something is violated, 2 bad input, 3 cannot tell"""
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_MAX_BUDGET = {"steps": 10**12, "nodes": 10**9}


class Asked(NamedTuple):
    flag: str
    text: str
    edge: str
    after: str


class _Ask(argparse.Action):
    def __call__(self, _: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        text = values if isinstance(values, str) else " ".join(values)
        asked = Asked(self.dest, text, namespace.edge, namespace.after)
        namespace.asked, namespace.unused = [*namespace.asked, asked], None


class _ForThoseThatFollow(argparse.Action):
    def __call__(self, _: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, values)
        namespace.unused = flag


def _listed(text: str) -> list[str]:
    return [each.strip().lower() for each in text.split(",")]


def _budget(text: str) -> dict[str, int]:
    limits = {}
    for each in _listed(text):
        found = re.fullmatch(r"(?:(steps|nodes)=)?([0-9]{1,13})([kmg]?)", each)
        what, count = (found[1] or "steps", int(found[2]) * _UNITS[found[3]]) if found else ("", 0)
        if not what:
            raise argparse.ArgumentTypeError(f"{each!r} is not like steps=50M or nodes=4M")
        if what in limits:
            raise argparse.ArgumentTypeError(
                f"{what} is given twice; write whole numbers, as 1500k"
            )
        if not 0 < count <= _MAX_BUDGET[what]:
            raise argparse.ArgumentTypeError(f"{what} must be 1 to {_MAX_BUDGET[what]:,}")
        limits[what] = count
    return limits


def parser() -> argparse.ArgumentParser:
    description = (
        "Works out what a service does to every packet, from the code that would run.\n"
        "It sends nothing, and needs no root."
    )
    result = cli.parser("flowcheck", description, _EPILOG, allow_abbrev=False)
    result.set_defaults(asked=[], unused=None)
    add = result.add_argument
    add("files", nargs="+", metavar="FILE", help="service or command files, or Click files")
    lists: dict[str, Any] = {"type": _listed, "action": "extend", "default": []}
    add("--only", metavar="CHECK,...", help="run only these checks", **lists)
    add("--skip", metavar="CHECK,...", help="leave these checks out", **lists)
    for flag, summary in (
        ("--allow", "expect all such packets to get through"),
        ("--deny", "expect that none does"),
        ("--connect", "expect each such SYN to lead to a connection"),
    ):
        add(flag, action=_Ask, metavar="PATTERN", help=summary)
    keep = "expect these fields of such packets to stay the same"
    add("--keep", action=_Ask, nargs=2, metavar=("FIELD,...", "PATTERN"), help=keep)
    add("--trace", action=_Ask, metavar="PACKET", help="show its way, instead of the checks")
    ahead: dict[str, Any] = {"action": _ForThoseThatFollow, "default": ""}
    add("--from", dest="edge", help="where the options that follow send in", **ahead)
    add("--after", metavar="PATTERN", help="for them, such a connection is made first", **ahead)
    add("--against", action="append", metavar="OLD", help="say what changes from this file")
    add("--pcap", metavar="FOLDER", help="write the packets of each finding there")
    add("--budget", type=_budget, default={}, metavar="steps=N,nodes=N", help="the most work")
    add("--json", action="store_true", help="print one JSON object")
    return result


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    options = parser().parse_intermixed_args(arguments)
    if options.unused:
        parser().error(f"{options.unused} goes ahead of the options that it is for")
    return options

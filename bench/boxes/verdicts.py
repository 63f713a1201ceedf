"""Sets the figures against each other and against the goals, and prints them."""

import statistics
from collections import defaultdict

from bench import common

_LOAD_GOALS_MS = {10: 3, 4000: 8}
_NAMES = ("case", "contender", "hook", "sink")
_TIME_GOALS = {"C": 1.1, "nftables": 1 / 2, "Click": 1 / 3}
_CORES_GOAL = 1.8


def _compare(rows):
    """Each row of one case's round gains its ratios."""

    def find(**wanted):
        return [row for row in rows if wanted.items() <= row.items()]

    for row in rows:
        row["of_bare_rate"] = 1 - row["over_bare_ns"] / row["ns"]
    for row in find(contender="Flowsig"):
        for peer in _TIME_GOALS:
            if found := find(contender=peer, sink=row["sink"] if peer == "C" else "tc"):
                row[f"of_{peer}_time"] = row["own_ns"] / min(each["own_ns"] for each in found)
        for earlier in find(contender="earlier", sink=row["sink"]):
            row["of_earlier_rate"] = earlier["ns"] / row["ns"]


def over(rounds):
    """One row for each contender. A figure is the list of what the rounds gave."""
    merged = defaultdict(lambda: defaultdict(list))
    for rows in rounds:
        _compare(rows)
        for row in rows:
            figures = merged[tuple(row.pop(name) for name in _NAMES)]
            for name, figure in row.items():
                figures[name].append(figure)
    return [dict(zip(_NAMES, key, strict=True)) | figures for key, figures in merged.items()]


def _spread(figures, form):
    return f"{statistics.median(figures):{form}} ({min(figures):{form}}..{max(figures):{form}})"


def _judged(figures, goal, is_floor):
    if not figures:
        return ""
    median = statistics.median(figures)
    is_met = median >= goal if is_floor else median <= goal
    return f"{_spread(figures, '.2f')} {'met   ' if is_met else 'missed'}"


def show_packets(results):
    line = "  {:<13} {:<9} {:<8} {:>5} {:>17} {:>9} {:>11} {:>24} {:>24} {:>24}".format
    print("64-byte packets on one core: median (range of the rounds)")
    print("  Own: CPU time less the generator's and the sink's")
    ratios = ("bare's rate", *(f"of the ns of {peer}" for peer in _TIME_GOALS))
    print(line("", "", "hook", "Mpps", "own ns", "over bare", *ratios))
    for row in sorted(results["rows"], key=lambda row: row["case"] != row["contender"]):
        cells = (
            *(row[name] for name in ("case", "contender", "hook")),
            f"{1e3 / statistics.median(row['ns']):.3f}",
            _spread(row["own_ns"], ".0f"),
            f"{statistics.median(row['over_bare_ns']):.0f}",
            f"{statistics.median(row['of_bare_rate']):.0%}",
            *(_judged(row.get(f"of_{who}_time"), goal, False) for who, goal in _TIME_GOALS.items()),
        )
        print(line(*cells).rstrip())
    for row in results["rows"]:
        if ratios := row.get("of_earlier_rate"):
            label = f"{row['case']}, {row['hook']}: of the earlier rate"
            common.show(label, _spread(ratios, ".2f"))
    print("  Where nftables has two rows, Flowsig is set against the faster.")
    if results["not_on_xdp"]:
        print(f"  These did not run on XDP: {', '.join(results['not_on_xdp'])}.")
    if not results["flowtable"]:
        print("  This kernel has no flowtable.")


def show_cores(results):
    print("The packets that two cores carry in tc, against one: median (range of the rounds)")
    for name, rounds in results.items():
        shared, apart = zip(*rounds, strict=True)
        figure = _judged(shared, _CORES_GOAL, is_floor=True)
        common.show(name, f"{figure}; on two platforms that share nothing {_spread(apart, '.2f')}")


def show_loading(results):
    print("Compiling and loading a firewall, with nothing cached")
    print("  Parsing ends with each rule as masked keys; compiling hashes them and writes code.")
    for each in results:
        total, goal = each["compile_and_load_ms"], _LOAD_GOALS_MS[each["rules"]]
        steps = f"{each['compile_ms']} to compile, {each['load_ms']} to load"
        verdict = f"{'under' if total < goal else 'over'} {goal} ms"
        figure = f"{total:6.2f} ms ({steps}), {verdict}; parsing took {each['parse_ms']} ms"
        common.show(f"{each['rules']} rules{', stateful' * each['stateful']}", figure)


def show_many(results):
    kind = "stateful" if results["stateful"] else "stateless"
    print(f"{results['pms']} {kind} firewalls, each checked, stand after {results['seconds']} s")
    for name, size in results["kib_each"].items():
        common.show(f"memory for each, with its service: {name}", f"{size:8.1f} KiB")

"""Sets the figures against each other and against the goals, and prints them."""

from bench import common

_LOAD_GOALS_MS = {10: 3, 4000: 8}


def compared(rows):
    """Each row gains its CPU time less the generator's, and its ratios."""

    def find(**wanted):
        return [row for row in rows if wanted.items() <= row.items()]

    for row in rows:
        (alone,), (bare,) = (find(case=each, sink=row["sink"]) for each in ("generator", "bare"))
        row["own_ns"] = row["ns"] - alone["ns"]
        row["over_bare_ns"] = row["ns"] - bare["ns"]
        row["of_bare_rate"] = row["pps"] / bare["pps"]
    for row in find(contender="Flowsig"):
        for peer in ("nftables", "Click"):
            if found := find(case=row["case"], contender=peer):
                row[f"of_{peer}_time"] = row["own_ns"] / min(each["own_ns"] for each in found)
        for earlier in find(case=row["case"], contender="earlier", sink=row["sink"]):
            row["of_earlier_rate"] = row["pps"] / earlier["pps"]
        if row["case"] == "nat-million":
            for few in find(case="nat", contender="Flowsig", sink=row["sink"]):
                row["of_rate_with_1000"] = row["pps"] / few["pps"]
    return rows


def _judged(row, name, goal, is_floor):
    if name not in row:
        return ""
    if row["contender"] != "Flowsig":
        return f"{row[name]:.0%}       "
    is_met = row[name] >= goal if is_floor else row[name] <= goal
    return f"{row[name]:.0%} {'met   ' if is_met else 'missed'}"


def show_packets(results):
    line = "  {:<14} {:<9} {:<13} {:>6} {:>6} {:>6} {:>9} {:>12} {:>13} {:>12}".format
    print("64-byte packets on one core. Own: CPU time less the generator's and the sink's")
    ratios = ("bare's rate", "nftables' ns", "Click's ns")
    print(line("", "", "hook", "Mpps", "ns", "own ns", "over bare", *ratios))
    for row in results["rows"]:
        least = 0.5 if row["case"] == "chain-of-nine" else 0.85
        cells = (
            *(row[name] for name in ("case", "contender", "hook")),
            f"{row['pps'] / 1e6:.3f}",
            *(f"{row[name]:.0f}" for name in ("ns", "own_ns", "over_bare_ns")),
            _judged(row, "of_bare_rate", least, is_floor=True),
            _judged(row, "of_nftables_time", 1 / 2, is_floor=False),
            _judged(row, "of_Click_time", 1 / 3, is_floor=False),
        )
        print(line(*cells).rstrip())
    for row in results["rows"]:
        if verdict := _judged(row, "of_rate_with_1000", 0.5, is_floor=True):
            common.show(f"NAT's rate, 1,000,000 flows to 1,000, {row['hook']}", verdict)
    for row in results["rows"]:
        if ratio := row.get("of_earlier_rate"):
            common.show(f"{row['case']}, {row['hook']}: of the earlier rate", f"{ratio:.0%}")
    print("  Where nftables has two rows, Flowsig is set against the faster.")
    if results["not_on_xdp"]:
        print(f"  These did not run on XDP: {', '.join(results['not_on_xdp'])}.")
    if not results["flowtable"]:
        print("  This kernel has no flowtable.")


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

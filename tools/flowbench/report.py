"""A run's results, as tables and as plots."""

import importlib.util
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from flowbench.errors import BenchError

_SHOWN = ("p50", "p90", "p99", "p99.9")
_GENERATOR_NOTE = """
* The generator was the limit, so the device can do at least this. A device that runs on the
  generator's own core, as behind a veth, slows the generator down instead of losing packets."""


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)).rstrip() for line in lines)


def run_text(run: dict[str, Any]) -> str:
    results = run["results"]
    rates = _table(
        ("Size", "Flows", "Loss-free pps ", "Mbit/s"),
        (
            (
                each["size"],
                each["flows"],
                f"{each['loss_free_pps']:,}{'*' if each['limit'] == 'generator' else ' '}",
                each["loss_free_mbps"],
            )
            for each in results
        ),
    )
    delays = _table(
        ("Size", "Flows", "Sent pps ", "Loss", *(f"{name} us" for name in _SHOWN)),
        (
            (
                each["size"],
                each["flows"],
                f"{load['sent_pps']:,}{' ' if load['generator_kept_up'] else '*'}",
                f"{load['loss']:.3%}",
                *(f"{load['latency_us'][n]:.1f}" if load["latency_us"] else "-" for n in _SHOWN),
            )
            for each in results
            for load in each["loads"]
        ),
    )
    skipped = "".join(f"; not {name}: {cause}" for name, cause in run["passed_over"].items())
    tables = f"{rates}\n\n{delays}"
    note = f"\n{_GENERATOR_NOTE}" if "*" in tables else ""
    return f"Generator: {run['generator']}{skipped}\n\n{tables}{note}"


def cycles_text(run: dict[str, Any]) -> str:
    rows = (
        (each["size"], f"{each['ns']:.0f}", each["cycles"], "passed" if each["passed"] else "kept")
        for each in run["results"]
    )
    table = _table(("Size", "ns", "Cycles", "The packet was"), rows)
    return f"{run['type']}, at {run['clock_ghz']} GHz\n\n{table}"


def check_plotting(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BenchError("a plot's file name ends in .png, .svg or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise BenchError("plots need matplotlib: pip install 'flowsig[plot]'")


def plot(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 4.5), layout="constrained")
    by_size, by_flows, by_rate = (figure.add_subplot(1, 3, at) for at in (1, 2, 3))
    results = run["results"]
    for axes, across, apart, unit in (
        (by_size, "size", "flows", "flows"),
        (by_flows, "flows", "size", "bytes"),
    ):
        for value in sorted({each[apart] for each in results}):
            line = sorted((e for e in results if e[apart] == value), key=lambda e: e[across])
            points = [(each[across], each["loss_free_pps"] / 10**6) for each in line]
            (drawn,) = axes.plot(*zip(*points, strict=True), label=f"{value} {unit}")
            for point, each in zip(points, line, strict=True):
                marker = "^" if each["limit"] == "generator" else "o"
                axes.plot(*point, marker, color=drawn.get_color())
        axes.set(ylabel="Loss-free rate, Mpps (\N{BLACK UP-POINTING TRIANGLE} at least)", ylim=0)
    by_size.set(xlabel="Frame size, bytes")
    by_flows.set(xlabel="Flows", xscale="log")
    for each in results:
        loads = sorted((e for e in each["loads"] if e["latency_us"]), key=lambda e: e["sent_pps"])
        rates = [load["sent_pps"] / 10**6 for load in loads]
        low, median, high, tail = (
            [load["latency_us"][name] for load in loads] for name in ("p25", "p50", "p75", "p99")
        )
        label = f"{each['size']} bytes, {each['flows']} flows"
        (drawn,) = by_rate.plot(rates, median, "o-", label=label)
        by_rate.plot(rates, tail, ":", color=drawn.get_color())
        by_rate.fill_between(rates, low, high, color=drawn.get_color(), alpha=0.2)
    by_rate.set(xlabel="Rate, Mpps", ylabel="Latency, \N{MICRO SIGN}s (quartiles; dotted: 99%)")
    if any(load["latency_us"] for each in results for load in each["loads"]):
        by_rate.set(yscale="log")
    for axes in figure.axes:
        axes.legend(fontsize="small")
        axes.grid(alpha=0.3)
    figure.savefig(path)

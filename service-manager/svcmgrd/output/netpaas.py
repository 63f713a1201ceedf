"""NetPaaS's answers, as text."""

from flowsig.nslp.netpaas import Answer, Site
from flowsig.runtime.terminal import Terminal

_HEADINGS = ("PLATFORM", "SERVERS", "FREE MCYCLES/S", "DELAY", "MBIT/S", "NEAREST TO")


def _row(site: Site) -> tuple[object, ...]:
    return (
        site.platform,
        site.servers,
        "" if site.free is None else f"{site.free / 1e6:,.1f}",
        "" if site.delay is None else f"{site.delay:g} ms",
        "" if site.bandwidth is None else f"{site.bandwidth:,.1f}",
        " ".join(site.users),
    )


def print_text(out: Terminal, answer: Answer) -> None:
    if answer.ranking:
        out.table(("RANK", "SERVER"), enumerate(answer.ranking, 1))
    elif answer.sites:
        out.table(_HEADINGS, map(_row, answer.sites))
    else:
        out.lines("No new server is needed.")
    if answer.mean_delay is not None and answer.worst_link is not None:
        delay, load = answer.mean_delay, answer.worst_link
        out.lines(
            "", f"The mean delay would be {delay:.3g} ms, and the fullest link at {load:.0%}."
        )
    if answer.is_cut_short:
        out.lines("The search ran out of time; there may be better places.")

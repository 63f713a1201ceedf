"""`observe`: a line for each of a service's packets, with what became of it."""

import contextlib
import time
from datetime import datetime
from ipaddress import ip_address
from typing import Any

from flowsig.client import Client
from flowsig.client.observing import Observation
from flowsig.lang.steps import Observe
from flowsig.nslp.uni import Remark
from flowsig.runtime.terminal import RED, YELLOW, Terminal, complain
from flowsig.text import address_and_port
from svcmgrd.output import json

POLL_SECONDS = 0.2
_COLOURS = {"dropped": RED, "rejected": RED}
_TCP_FLAGS = "FSRP.UEW"


def follow(out: Terminal, client: Client, step: Observe, json_as: str) -> None:
    """Prints until Ctrl-C, or until nobody reads. Raises RequestError."""
    observation = Observation(step.service, step.pattern, *step.selected, step.target)
    told: tuple[Remark, ...] = ()
    with contextlib.suppress(KeyboardInterrupt):
        while not out.is_unread:
            for entry in observation.more(client):
                if json_as:
                    json.print_watched(out, json_as, **entry)
                else:
                    _print(out, entry)
            for each in set(observation.remarks) - set(told):
                complain(f"the packets of {each.platform} are missing: {each.text}")
            told = observation.remarks
            time.sleep(POLL_SECONDS)


def _print(out: Terminal, entry: dict[str, Any]) -> None:
    when = datetime.fromisoformat(entry["timestamp"]).astimezone()
    start = f"{when:%H:%M:%S}.{when.microsecond // 1000:03}  {entry['host']}"
    if "left_out" in entry:
        out.lines(f"{start}  {entry['left_out']['packets']} packets are left out", colour=YELLOW)
        return
    verdict = entry["verdict"]
    line = f"{start}  {entry.get('in_iface', '')}  {_packet(entry)}  {_verdict(entry, verdict)}"
    out.lines(line, colour=_COLOURS.get(verdict["action"], ""))


def _packet(entry: dict[str, Any]) -> str:
    if "proto" not in entry:
        return "not IP"
    text = f"{entry['proto'].lower()} {_ends(entry)}"
    if "tcp" in entry:
        bits = int(entry["tcp"]["tcp_flags"], 16)
        letters = (each for at, each in enumerate(_TCP_FLAGS) if bits >> at & 1)
        return f"{text} [{''.join(letters)}]"
    if "icmp_type" in entry:
        return f"{text} type {entry['icmp_type']}"
    return f"icmp error for {text}" if "icmp_error" in entry else text


def _ends(ends: dict[str, Any]) -> str:
    return " > ".join(
        address_and_port(ip_address(ends[f"{side}_ip"]), ends[f"{side}_port"])
        if f"{side}_port" in ends
        else ends[f"{side}_ip"]
        for side in ("src", "dest")
    )


def _verdict(entry: dict[str, Any], verdict: dict[str, str]) -> str:
    action, pm, rule = verdict["action"], verdict.get("pm"), verdict.get("rule")
    if action in ("dropped", "rejected"):
        cause = verdict["cause"]
        return f"{action}{f' by {pm}' if pm else ''}{f' ({cause})' * (cause != action)}" + (
            f": {rule}" if rule else ""
        )
    text = "given to the host" if action == "to-host" else f"{action} to {verdict['out_iface']}"
    if "translated" in entry:
        text += f" as {_ends(entry['translated'])}"
    return f"{text}; {pm}: {rule}" if rule else text

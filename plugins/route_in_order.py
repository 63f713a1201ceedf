#!/usr/bin/env python3
"""A routing helper: connects each platform's PMs in order, and joins neighbours by tunnels.

Where there is a broker it leaves that to the broker, which also adds the platforms between them.
It is one-shot: started for each request. Fields that are empty are absent from the JSON.
"""

import json
import socket
import sys
from itertools import pairwise
from typing import Any

Json = dict[str, Any]


def only(interfaces: list[Json], direction: str, owner: str) -> str:
    names = [each["name"] for each in interfaces if each["direction"] == direction]
    if len(names) != 1:
        raise ValueError(f"{owner} needs exactly one {direction}, not {len(names)}")
    return str(names[0])


def interface(fpro: Json, direction: str) -> str:
    return only(fpro.get("interfaces", []), direction, fpro["platform"]["name"])


def connect(fpro: Json) -> None:
    steps, last = [], interface(fpro, "ingress")
    for pm in fpro["pms"]:
        into, out = (
            only(pm.get("ports", []), direction, pm["name"]) for direction in ("ingress", "egress")
        )
        steps += [
            {"source": last, "target": into},
            {"source": into, "target": out, "pm": pm["name"]},
        ]
        last = out
    steps.append({"source": last, "target": interface(fpro, "egress")})
    fpro["connections"] = [step | {"name": f"from-{step['source']}"} for step in steps]


def join(before: Json, after: Json) -> None:
    out, into = interface(before, "egress"), interface(after, "ingress")
    for fpro, kind, near, far in ((before, "down", out, into), (after, "up", into, out)):
        action = {
            "name": f"tunnel-{near}",
            "peer_action": f"tunnel-{far}",
            "kind": f"tun-{kind}stream",
        }
        fpro.setdefault("actions", []).append(action | {"interface": near, "other_interface": far})


def complete(fpr: Json) -> Json:
    for fpro in fpr["fpros"]:
        if fpro.get("pms") and not fpro.get("connections"):
            connect(fpro)
    for before, after in pairwise(fpr["fpros"]):
        if not any(each["kind"] == "tun-downstream" for each in before.get("actions", [])):
            join(before, after)
    return fpr


def ask_broker(path: str, fpr: Json) -> Json:
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(path)
        link.sendall(json.dumps({"version": 1, "op": "complete", "fpr": fpr}).encode() + b"\n")
        return dict(json.loads(link.makefile("rb").readline()))


def route(request: Json) -> Json:
    if "broker" in request:
        reply = ask_broker(request["broker"], request["fpr"])
        if reply["outcome"] == "done":
            return dict(reply["fpr"])
        if reply["outcome"] == "refused":
            raise ValueError(f"the broker says: {reply['cause']}")
        print(f"{reply['cause']}; joining the platforms directly", file=sys.stderr)
    return complete(request["fpr"])


try:
    print(json.dumps({"ok": True, "fpr": route(json.load(sys.stdin))}))
except (OSError, ValueError) as error:
    print(json.dumps({"ok": False, "cause": str(error)}))

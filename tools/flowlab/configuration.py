"""Writes each node's configuration files and certificates."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from flowlab.plan import CONTROL_NIC
from flowlab.record import BadInput, Lab, LabNode
from flowsig.runtime import settings
from flowsig.runtime.errors import StartError
from flowsig.runtime.security import pki
from flowsig.runtime.security.tls import Role

_DEFAULT_UNI_PORT = 50001
_SETTING = re.compile(r"(?:([^=]+):)?([^=:\[\]]+)\.([\w-]+)\s*=(.*)")

Sections = dict[str, dict[str, object]]


class Setting(NamedTuple):
    """One `--set` option. With no node, it applies to all."""

    node: str | None
    section: str
    key: str
    value: str


def parse_setting(text: str, lab: Lab) -> Setting:
    found = _SETTING.fullmatch(text)
    if found is None or not text.isprintable():
        raise BadInput(f"--set takes [NODE:]SECTION.KEY=VALUE, not {text!r}")
    node, section, key, value = found.groups()
    if node is not None and not (lab.node(node).is_platform or lab.node(node).is_broker):
        raise BadInput(f"--set: {node} is not a platform or a broker")
    return Setting(node, section, key.lower(), value)


def write(
    lab: Lab, extra: Sequence[Setting], operator: LabNode, targets: Sequence[tuple[str, int]]
) -> None:
    """Writes all files of a lab.

    `targets` are the addresses and ports that requests are sent to.
    """
    authority = pki.Authority.create(lab.folder(operator) / "pki")
    authority.issue(Role.ADMIN, "operator", authority.folder / "operator.pem")
    reaching = []
    tenants: set[str] = set()
    for name, node in lab.nodes.items():
        if node.is_platform:
            folder = lab.folder(node) / "pki"
            authority.issue(Role.PLATFORM, name, folder / "platform.pem")
            authority.issue(Role.ADMIN, "operator", folder / "operator.pem")
            sections = platform_sections(lab, name, targets)
            written = write_file(lab.folder(node) / "sigmgr.conf", sections, name, extra)
            signald = written.signald
            tenants |= written.tenants.keys()
            reaching.append(
                {
                    "service-api-addr": node.address,
                    "service-api-port": signald.service_api_port,
                    "security": signald.security,
                }
            )
            write_operator_file(lab.folder(node), reaching[-1])
    addresses = {each.address for each in lab.nodes.values() if each.is_platform}
    known = [f"[{address}]:{port}" for address, port in targets if address in addresses]
    heads = " ".join(known) if known[1:] else ""
    for node in lab.nodes.values():
        if not node.is_platform:
            # It gets a sigmgr.conf too, so that no command run there reads the machine's own.
            write_file(lab.folder(node) / "sigmgr.conf", paths(lab, node))
            write_operator_file(lab.folder(node), reaching[0], heads=heads)
    for name in tenants:
        folder = lab.tenant_folder(name)
        authority.issue(Role.TENANT, name, folder / "pki/operator.pem")
        write_operator_file(folder, reaching[0], heads=heads)


def paths(lab: Lab, node: LabNode) -> Sections:
    folder, memory = lab.folder(node), lab.memory(node)
    return {
        "signald": {"authority": folder / "pki/authority.pem", "log": folder / "log/signald.log"},
        "transportd": {"log": folder / "log/transportd.log"},
        "flowstream": {"log": folder / "log/flowstream.log", "pin-dir": memory / "bpf/flowsig"},
        "sigmgr": {
            "log": folder / "log/sigmgr.log",
            "run-dir": memory / "run",
            "state-dir": folder / "state",
        },
    }


def platform_sections(lab: Lab, name: str, targets: Sequence[tuple[str, int]]) -> Sections:
    node = lab.nodes[name]
    asked = [port for address, port in targets if address == node.address]
    uni_port = next(port for port in (*asked, _DEFAULT_UNI_PORT, 50003) if port != node.port)
    control = node.nics[CONTROL_NIC].addresses if CONTROL_NIC in node.nics else []
    both_versions = len({":" in address for address in control}) > 1
    quote = "'" if '"' in name else '"'
    sections = paths(lab, node)
    sections["signald"] |= {
        "service-api-addr": node.address,
        "service-api-port": uni_port,
        "sigmgr-api-addr": "::" if both_versions else node.address,
        "sigmgr-api-port": node.port,
    }
    if node.wire_nics:
        sections["flowstream"]["wire-nics"] = " ".join(node.wire_nics)
    sections["flowstream"] |= {key: " ".join(words) for key, words in node.flowstream_keys.items()}
    own: dict[str, object] = {"platform-id": quote + name + quote}
    return {"change-nslp": own, **sections}


def write_operator_file(
    folder: Path, reaching: dict[str, object], more: Sections | None = None, heads: str = ""
) -> None:
    sections: Sections = {
        "signald": {"authority": folder / "pki/authority.pem", **reaching},
        "svcmgrd": {"history": folder / "history", **({"heads": heads} if heads else {})},
    }
    write_file(folder / "svcmgrd.conf", sections | (more or {}))


def write_file(
    path: Path, sections: Sections, node: str = "", extra: Sequence[Setting] = ()
) -> settings.Settings:
    """Writes a configuration file with the node's `--set` options, and checks it."""
    sections = {title: dict(values) for title, values in sections.items()}
    for each in extra:
        if each.node in (None, node):
            sections.setdefault(each.section, {})[each.key] = each.value
    path.parent.mkdir(exist_ok=True)
    blocks = (
        f"[{title}]\n" + "".join(f"{key} = {value}\n" for key, value in values.items())
        for title, values in sections.items()
    )
    path.write_text("\n".join(blocks), encoding="utf-8")
    try:
        return settings.read(path)
    except StartError as error:
        raise BadInput(f"--set: {str(error).partition(': ')[2]}") from None

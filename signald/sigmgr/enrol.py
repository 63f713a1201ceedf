"""A host's side of joining a domain: `sigmgr init`, `pki request` and `pki accept`."""

import ipaddress
import shlex
import socket
import sys
from pathlib import Path

from flowsig.runtime import ini, settings
from flowsig.runtime.errors import StartError
from flowsig.runtime.security import csr, pki, tls
from flowsig.runtime.security.tls import Role
from flowsig.runtime.terminal import say

LOGS = "/var/log/flowsig"


def _program(role: Role) -> str:
    return {Role.PLATFORM: "sigmgr", Role.BROKER: "svcbrokerd"}.get(role, "svcmgrd")


def _files(role: Role, config: str | None) -> tls.Files:
    read = {Role.PLATFORM: settings.for_platform, Role.BROKER: settings.for_broker}
    return tls.files_of(read.get(role, settings.for_operator)(config), platform=role.serves)


def _keys(role: Role, name: str, address: str) -> ini.Keys:
    if role is Role.PLATFORM:
        return {
            ("change-nslp", "platform-id"): name,
            ("signald", "service-api-addr"): address,
            ("signald", "sigmgr-api-addr"): address,
        }
    if role is Role.BROKER:
        return {("svcbrokerd", "provider"): name, ("svcbrokerd", "address"): address}
    return {("signald", "service-api-addr"): address}


def _unless_set(role: Role) -> ini.Keys:
    """Returns the keys that `init` writes only if the file does not have them."""
    daemons = ("signald", "transportd", "flowstream", "sigmgr")
    logging = {Role.PLATFORM: daemons, Role.BROKER: ("svcbrokerd",)}.get(role, ())
    logs = {(each, "log"): f"{LOGS}/{each}.log" for each in logging}
    return {("signald", "authority"): "flowsig/pki/authority.pem", **logs}


def _address(text: str, role: Role) -> str:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise StartError(f"{text!r} is not an IP address") from None
    if role.serves:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.bind((str(address), 0))
        except OSError:
            say(f"warning: {address} is not an address of this host yet", stream=sys.stderr)
    return str(address)


def init(role: Role, name: str, address: str, config: str | None, *, force: bool) -> int:
    """Writes a host's configuration, key and signing request.

    A second run changes nothing, and a key that exists is always kept.
    """
    pki.check_name(name)
    keys = _keys(role, name, _address(address, role))
    path = settings.location(_program(role), config, to_write=True)
    before = settings.read(path) if path.exists() else None
    text = ini.with_keys(path, keys, _unless_set(role), replace=force)

    authority = path.absolute().parent / _unless_set(role)["signald", "authority"]
    files = tls.files_of(_as_it_will_be(before, authority, role), platform=role.serves)
    if not force:
        csr.refuse_another_holder(files, role, name)
    is_new_key = not files.key.exists()
    request = csr.make_request(files, role, name)
    if text is not None:
        pki.write(path.resolve(), text.encode(), path.stat().st_mode & 0o777 if before else 0o644)
    say(
        f"{'kept' if text is None else 'wrote'} {path}",
        f"{'made' if is_new_key else 'kept'} the key {files.key}; it never leaves this host",
        f"wrote the request {files.request}, for the key {request.fingerprint}",
        "next, where the authority is (on this host, leave --via out):",
        f"  sigmgr pki sign {role} {shlex.quote(name)} --via 'ssh USER@HOST'",
    )
    return 0


def _as_it_will_be(
    before: settings.Settings | None, authority: Path, role: Role
) -> settings.Settings:
    """Returns the settings that will hold once `init` has written the configuration."""
    from msgspec.structs import replace

    own = before or settings.Settings()
    if not (own.path and ini.IniFile(own.path).has("signald", "authority")):
        own = replace(own, signald=replace(own.signald, authority=authority))
    return replace(own, is_broker=role is Role.BROKER)


def request(role: Role, config: str | None) -> bytes:
    path = _files(role, config).request
    if not path.exists():
        raise StartError(f"there is no {path}; `sigmgr init {role} NAME ADDRESS` makes it")
    return path.read_bytes()


def accept(data: bytes, config: str | None, *, force: bool) -> list[str]:
    """Installs the authority's answer, and returns the lines to print."""
    answer = csr.Answer.read(data)
    files = _files(answer.role, config)
    missing = answer.install(files, force=force)
    program = _program(answer.role)
    step = f"; `{program} start` runs it" if answer.role.serves else ""
    told = [f"installed {files.certificate} for {answer.role} {answer.name}{step}"]
    if missing:
        told.append(
            f"warning: {files.revoked} lacks {missing} of the authority's revocations, but was "
            "kept, as it has others; revoke those at the authority too, and sign again"
        )
    return told

"""`sigmgr init` and `sigmgr pki`: their options, and the authority's side."""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

from flowsig.runtime import settings
from flowsig.runtime.errors import StartError
from flowsig.runtime.security.tls import Role
from flowsig.runtime.terminal import say


def _add_holder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("role", choices=[role.value for role in Role], help="what it may do")
    parser.add_argument("name", help="the platform-id, provider, tenant or administrator")


def add_init(parser: argparse.ArgumentParser) -> None:
    _add_holder(parser)
    parser.add_argument(
        "address", help="the host's control address; for a person, that of the platform to ask"
    )
    parser.add_argument(
        "--force", action="store_true", help="replace another name or address; a key is kept"
    )


def add_pki(parser: argparse.ArgumentParser, config: argparse.ArgumentParser) -> None:
    folder = argparse.ArgumentParser(add_help=False)
    folder.add_argument(
        "--dir",
        type=Path,
        help=f"the authority's folder (default: {settings.PKI_DIR}, or ~/.config/flowsig/pki)",
    )
    steps = parser.add_subparsers(dest="step", required=True, metavar="STEP")

    def step(name: str, purpose: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        return steps.add_parser(name, parents=parents, help=purpose, description=purpose)

    step("init", "make the domain's authority", folder)
    sign = step("sign", "check a host's request, and give the host its certificate", folder, config)
    _add_holder(sign)
    add = sign.add_mutually_exclusive_group().add_argument
    add("--via", metavar="COMMAND", help="runs a command on that host, such as 'ssh root@HOST'")
    add("--request", metavar="FILE", help="read it here (- is standard input), print the answer")
    request = step("request", "print this host's signing request", config)
    request.add_argument("role", choices=[role.value for role in Role], help="as given to init")
    accept = step("accept", "install the answer to this host's request", config)
    accept.add_argument("file", nargs="?", default="-", help="default: standard input")
    for each in (sign, accept):
        each.add_argument("--force", action="store_true", help="take it out of another domain")
    issue = step("issue", "make a certificate and its key here", folder)
    _add_holder(issue)
    issue.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: platform.pem, broker.pem or operator.pem in the authority's folder",
    )
    for each in (sign, issue):
        each.add_argument("--days", type=float, default=730, help="default: %(default)s")
    revoke = step("revoke", "revoke a certificate", folder)
    revoke.add_argument("certificate", type=Path, help="`sign` keeps a copy of each in issued/")


def run(options: argparse.Namespace) -> int:
    from flowsig.runtime.security import pki
    from signald.sigmgr import enrol

    config = getattr(options, "config", None)
    if options.command == "init":
        role = Role(options.role)
        return enrol.init(role, options.name, options.address, config, force=options.force)
    if options.step in ("sign", "issue") and not options.days > 0:
        raise StartError("--days must be above 0")
    match options.step:
        case "init":
            say(f"made the authority {pki.Authority.create(_folder(options)).path}")
        case "sign":
            _sign(options, config)
        case "request":
            sys.stdout.buffer.write(enrol.request(Role(options.role), config))
        case "accept":
            say(*enrol.accept(_read(options.file), config, force=options.force))
        case "revoke":
            path = pki.Authority(_folder(options)).revoke(options.certificate)
            say(f"revoked; copy {path} to every platform, beside its authority.pem")
        case "issue":
            role, folder = Role(options.role), _folder(options)
            out = options.out or folder / (f"{role}.pem" if role.serves else "operator.pem")
            pki.Authority(folder).issue(role, options.name, out, options.days)
            say(f"made {out} and {out.with_suffix('.key').name} for {role} {options.name}")
    return 0


def _folder(options: argparse.Namespace) -> Path:
    usual = settings.PKI_DIR if os.geteuid() == 0 else settings.own_folder() / "flowsig/pki"
    return Path(options.dir or usual)


def _read(file: str) -> bytes:
    from flowsig.runtime.security.csr import MAX_FILE_BYTES

    with open(0 if file == "-" else file, "rb", closefd=file != "-") as stream:
        return stream.read(MAX_FILE_BYTES)


def _sign(options: argparse.Namespace, config: str | None) -> None:
    from flowsig.runtime.security import csr, pki
    from signald.sigmgr import enrol

    authority, role = pki.Authority(_folder(options)), Role(options.role)
    if options.via is not None and config:
        raise StartError("-c names a file of this host; use --via 'ssh HOST env SIGMGR_CONF=FILE'")
    if options.via is not None:
        data = _there(options.via, "request", role)
    else:
        data = _read(options.request) if options.request else enrol.request(role, config)
    request = csr.Request.read(data)
    if (request.role, request.name) != (role, options.name):
        raise StartError(
            f"the request is for {request.role} {request.name}, not {role} {options.name}; "
            "nothing was signed"
        )
    signed = authority.sign(role, request.name, request.key, options.days)
    say(
        f"signed {role} {request.name}, with the key {request.fingerprint}, until {signed.end:%F}",
        f"kept a copy, for `sigmgr pki revoke`: {signed.copy}",
        stream=sys.stderr if options.request else sys.stdout,
    )
    if options.via is not None:
        told = _there(options.via, "accept", *["--force"] * options.force, given=signed.answer)
        say(*told.decode(errors="replace").splitlines())
    elif options.request:
        sys.stdout.buffer.write(signed.answer)
    else:
        say(*enrol.accept(signed.answer, config, force=options.force))


def _there(via: str, *step: str, given: bytes = b"") -> bytes:
    """Runs a step of `sigmgr pki` on another host, and returns its output.

    ssh hands its arguments to a shell, so `step` must hold only fixed words, and never a name.
    """
    try:
        prefix = shlex.split(via)
    except ValueError as error:
        raise StartError(f"--via: {str(error).lower()}") from None
    command = [*prefix, "sigmgr", "pki", *step]
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE)
    if done.returncode:
        raise StartError(f"`{shlex.join(command)}` ended with status {done.returncode}")
    return done.stdout

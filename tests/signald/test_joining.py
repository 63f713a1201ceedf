"""`sigmgr init` and `sigmgr pki`, with a folder for each host."""

import base64
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from flowsig.runtime import settings
from flowsig.runtime.errors import StartError
from flowsig.runtime.security import pki, tls
from signald.sigmgr.main import main

ETC = Path(__file__).parents[2] / "etc"
INIT = "init platform edge 127.0.0.2 -c edge/sigmgr.conf"
SIGN = "pki sign platform edge --dir ca -c edge/sigmgr.conf"


@pytest.fixture
def sigmgr(tmp_path, monkeypatch, capfd):
    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["sigmgr", *shlex.split(line)])
        found = main()
        out, err = capfd.readouterr()
        assert found == status, out + err
        return err if status else out

    monkeypatch.chdir(tmp_path)
    run("pki init --dir ca")
    return run


def contents(folder):
    return {each: each.read_bytes() for each in Path(folder).rglob("*") if each.is_file()}


def flaw(path="edge/sigmgr.conf", read=settings.for_platform):
    return tls.Credentials(read(path), platform=True).validation_error()


def test_two_commands_and_no_key_travels(sigmgr, tmp_path):
    name = "it's $(touch pwned) <1>"
    made = sigmgr(f"init platform {shlex.quote(name)} 127.0.0.2 -c edge/sigmgr.conf")
    with pytest.raises(StartError, match="is not signed yet"):
        flaw()
    # As ssh does, it hands its arguments to a shell. It also notes all that passes.
    ssh = tmp_path / "ssh"
    ssh.write_text(
        f"#!/bin/sh\nexport PATH={Path(sys.executable).parent}:$PATH SIGMGR_CONF=edge/sigmgr.conf\n"
        'tee -a wire | sh -c "$*" | tee -a wire\n'
    )
    ssh.chmod(0o755)
    signed = sigmgr(f"pki sign platform {shlex.quote(name)} --dir ca --via ./ssh")
    assert flaw() == ""
    assert settings.for_platform("edge/sigmgr.conf").platform_id == name
    fingerprint = made.partition("for the key ")[2].split()[0]
    assert f"signed platform {name}, with the key {fingerprint}" in signed
    wire = Path("wire").read_text()
    assert "CERTIFICATE REQUEST" in wire and "BEGIN CERTIFICATE-" in wire and "PRIVATE" not in wire
    assert [each.name for each in Path("ca").rglob("*.key")] == ["authority.key"]
    assert Path("edge/flowsig/pki/platform.key").stat().st_mode & 0o777 == 0o600
    assert not Path("pwned").exists()


@pytest.mark.parametrize("role", ["admin", "tenant", "broker"])
def test_other_roles_by_hand(sigmgr, role):
    sigmgr(f"init {role} x 127.0.0.2 -c x/conf")
    Path("request").write_text(sigmgr(f"pki request {role} -c x/conf"))
    Path("answer").write_text(sigmgr(f"pki sign {role} x --dir ca --request request"))
    sigmgr("pki accept answer -c x/conf")
    if role == "broker":
        assert flaw("x/conf", settings.for_broker) == ""
        return
    own = settings.for_operator("x/conf")
    certificate = tls.Credentials(own, platform=False).certificate
    assert pki.holder(pki.read_certificates(certificate)[0].subject) == (role, "x")
    assert own.signald.service_api_addr == "127.0.0.2"


def test_a_person_needs_no_root(sigmgr, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SVCMGRD_CONF", raising=False)
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    for line in ("pki init", "init admin alice 127.0.0.2", "pki sign admin alice"):
        sigmgr(line)
    found = tls.Credentials(settings.for_operator(), platform=False)
    assert found.certificate == tmp_path / "home/flowsig/pki/operator.pem"


def test_the_sample_is_filled_in_and_nothing_is_overwritten(sigmgr):
    Path("edge").mkdir()
    config = Path(shutil.copy(ETC / "sigmgr.conf", "edge"))
    config.write_text(config.read_text() + "[tenant acme]\nnics = lan0 ; mine\n")
    sigmgr(INIT)
    sigmgr(SIGN)
    assert "nics = lan0 ; mine" in config.read_text()
    assert settings.for_platform(config).signald.sigmgr_api_addr == "127.0.0.2"
    sigmgr(INIT)
    before = contents("edge")
    assert 'platform-id is "edge" already' in sigmgr(INIT.replace(" edge ", " core "), 1)
    assert 'addr is "127.0.0.2" already' in sigmgr(INIT.replace(".2 ", ".3 "), 1)
    assert "not an IP address" in sigmgr(INIT.replace(".2 ", ",2 "), 1)
    assert "cannot stand in" in sigmgr(INIT.replace(" edge ", " 'a\n[b]' "), 1)
    sigmgr("pki init --dir other")
    assert "in another domain" in sigmgr(SIGN.replace("dir ca", "dir other"), 1)
    assert contents("edge") == before

    sigmgr(INIT.replace(" edge ", " core ") + " --force")
    sigmgr("pki sign platform core --dir other -c edge/sigmgr.conf --force")
    key = Path("edge/flowsig/pki/platform.key")
    assert flaw() == "" and key.read_bytes() == before[key]


def test_the_signer_checks_the_request(sigmgr):
    def refused(data):
        Path("request").write_bytes(data)
        return sigmgr("pki sign platform edge --dir ca --request request", 1)

    def request(role, key):
        draft = x509.CertificateSigningRequestBuilder(pki.subject(role, "edge"))
        draft = draft.add_extension(x509.BasicConstraints(True, None), critical=True)
        return draft.sign(key, hashes.SHA256()).public_bytes(pki.PEM)

    assert "not a signing request" in refused(b"Welcome to edge\n")
    assert "is for admin edge, not platform edge" in refused(request("admin", pki.new_key()))
    assert "P-256" in refused(request("platform", ec.generate_private_key(ec.SECP384R1())))
    good = request("platform", pki.new_key())
    first, *body, last = good.splitlines()
    changed = base64.b64decode(b"".join(body)).replace(b"edge", b"Edge")
    assert "changed on the way" in refused(b"\n".join([first, base64.encodebytes(changed) + last]))
    assert not Path("ca/issued").exists()

    Path("request").write_bytes(good)
    Path("answer").write_text(sigmgr("pki sign platform edge --dir ca --request request"))
    extensions = pki.read_certificates(Path("answer"))[0].extensions
    assert not extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    sigmgr(INIT)
    assert "for another key" in sigmgr("pki accept answer -c edge/sigmgr.conf", 1)


def test_revoking_by_the_copy_and_renewing(sigmgr):
    sigmgr(INIT)
    sigmgr(SIGN)
    (copy,) = Path("ca/issued").iterdir()
    sigmgr(f"pki revoke --dir ca {copy}")
    sigmgr(SIGN)
    assert flaw() == ""
    shutil.copy(copy, "edge/flowsig/pki/platform.pem")
    assert "is revoked" in flaw()


@pytest.mark.parametrize("days", ["0", "-1", "nan"])
@pytest.mark.parametrize("step", [SIGN, "pki issue platform edge --dir ca"])
def test_no_certificate_is_made_that_has_ended_already(sigmgr, step, days):
    sigmgr(INIT)
    sigmgr(step)
    before = contents(".")
    assert "--days must be above 0" in sigmgr(f"{step} --days {days}", status=1)
    assert contents(".") == before


def test_an_expired_answer_does_not_replace_a_certificate(sigmgr):
    sigmgr(INIT)
    sigmgr(SIGN)
    key = pki.read_key(Path("edge/flowsig/pki/platform.key")).public_key()
    signed = pki.Authority(Path("ca")).sign(tls.Role.PLATFORM, "edge", key, days=-1)
    Path("answer").write_bytes(signed.answer)
    assert "ended on" in sigmgr("pki accept answer -c edge/sigmgr.conf", status=1)
    assert flaw() == ""


def revoke_one(sigmgr, authority):
    sigmgr(f"pki issue admin gone --dir {authority} --out gone.pem")
    sigmgr(f"pki revoke gone.pem --dir {authority}")
    return Path(authority, "revoked.pem").read_bytes()


def test_a_host_that_changes_domains_takes_the_new_revocation_list(sigmgr):
    sigmgr(INIT)
    revoke_one(sigmgr, "ca")
    sigmgr(SIGN)
    sigmgr("pki init --dir other")
    wanted = revoke_one(sigmgr, "other")
    sigmgr("pki sign platform edge --dir other -c edge/sigmgr.conf --force")
    assert Path("edge/flowsig/pki/revoked.pem").read_bytes() == wanted


def test_revocation_lists_that_have_parted_are_told_of(sigmgr):
    sigmgr(INIT)
    held = revoke_one(sigmgr, "ca")
    assert "warning" not in sigmgr(SIGN)
    Path("ca/revoked.pem").unlink()
    revoke_one(sigmgr, "ca")
    assert "lacks 1 of the authority's revocations" in sigmgr(SIGN)
    assert Path("edge/flowsig/pki/revoked.pem").read_bytes() == held

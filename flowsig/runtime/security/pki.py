"""A domain's X.509 authority: makes it, issues certificates and revokes them."""

from __future__ import annotations

import os
import re
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from flowsig.runtime.errors import StartError
from flowsig.runtime.security.revocation import read_revoked
from flowsig.runtime.security.tls import Role

PEM = serialization.Encoding.PEM
AUTHORITY_DAYS = 7300
CERTIFICATE_DAYS = 730
# A host whose clock is a little behind must accept a certificate that was just made.
_BACKDATE = timedelta(hours=1)


class Signed(NamedTuple):
    answer: bytes
    """This is the PEM that `csr.Answer` reads."""
    copy: Path
    end: datetime


class Authority:
    """An authority's folder: authority.pem, authority.key and, after a revocation, revoked.pem."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "authority.pem"
        key_path = folder / "authority.key"
        if not key_path.exists():
            raise StartError(f"{folder} holds no authority's key; `sigmgr pki init` makes one")
        key = read_key(key_path)
        own = [
            each for each in read_certificates(self.path) if each.public_key() == key.public_key()
        ]
        if not own:
            raise StartError(f"{key_path} is not the key of {self.path}")
        self._key, self._certificate = key, own[0]

    @classmethod
    def create(cls, folder: Path) -> Authority:
        for name in ("authority.key", "authority.pem"):
            if (folder / name).exists():
                raise StartError(f"{folder / name} exists, and a new one would lock its users out")
        key = new_key()
        # The name is unique, so that an old and a new authority can be trusted side by side.
        own = _name("authority", f"Flowsig authority {secrets.token_hex(6)}")
        certificate = (
            _draft(own, own, key.public_key(), AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(authority=True), critical=True)
            .sign(key, hashes.SHA256())
        )
        _write_pair(folder / "authority.pem", certificate, key)
        return cls(folder)

    def issue(self, role: Role, name: str, out: Path, days: float = CERTIFICATE_DAYS) -> None:
        """Writes the certificate to `out`, and its key and a missing authority.pem beside it."""
        if out.suffix == ".key" or out.stem in ("authority", "revoked"):
            raise StartError(f"{out} cannot be the certificate's file; choose another name")
        key = new_key()
        certificate = self._certify(role, name, key.public_key(), days)
        # A certificate may be renewed, but another party's key must not be overwritten.
        if out.exists() and (found := read_certificates(out)[0].subject) != certificate.subject:
            whose = " ".join(str(part.value) for part in found)
            raise StartError(f"{out} is the certificate of {whose}; name another file with --out")
        _write_pair(out, certificate, key)
        if not (out.parent / "authority.pem").exists():
            write(out.parent / "authority.pem", self.path.read_bytes(), 0o644)

    def sign(self, role: Role, name: str, key: ec.EllipticCurvePublicKey, days: float) -> Signed:
        """Certifies a host's key. A copy is kept, so that a lost host can still be revoked."""
        certificate = self._certify(role, name, key, days)
        label = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
        copy = self.folder / f"issued/{role}-{label}-{certificate.serial_number % 2**48:012x}.pem"
        write(copy, certificate.public_bytes(PEM), 0o644)
        parts = (copy, self.path, self.folder / "revoked.pem")
        answer = b"".join(each.read_bytes() for each in parts if each.exists())
        return Signed(answer, copy, certificate.not_valid_after_utc)

    def _certify(
        self, role: Role, name: str, key: ec.EllipticCurvePublicKey, days: float
    ) -> x509.Certificate:
        if not abs(days) <= AUTHORITY_DAYS:
            raise StartError(f"a certificate lasts {AUTHORITY_DAYS} days at most")
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if role.serves:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            _draft(subject(role, name), self._certificate.subject, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(authority=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(signer, critical=False)
            .sign(self._key, hashes.SHA256())
        )

    def revoke(self, certificate: Path) -> Path:
        """Adds a certificate to the revocation list, and returns the list's path."""
        path = self.folder / "revoked.pem"
        now = datetime.now(UTC)
        entries = {each.serial_number: each for each in read_revoked(path)} if path.exists() else {}
        serial = read_certificates(certificate)[0].serial_number
        entries.setdefault(serial, x509.RevokedCertificateBuilder(serial, now).build())
        draft = x509.CertificateRevocationListBuilder(
            self._certificate.subject,
            now,
            now + timedelta(days=AUTHORITY_DAYS),
            revoked_certificates=list(entries.values()),
        )
        write(path, draft.sign(self._key, hashes.SHA256()).public_bytes(PEM), 0o644)
        return path


def read_certificates(path: Path) -> list[x509.Certificate]:
    """Returns the certificates in a PEM file. Raises StartError."""
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except OSError as error:
        raise StartError(f"{path}: {error.strerror}") from None
    except ValueError:
        raise StartError(f"{path} is not a certificate in PEM") from None


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        raise StartError(f"{path} is not a private key in PEM") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise StartError(f"{path} is not a key on an elliptic curve")
    return key


def check_name(name: str) -> None:
    """Raises StartError unless the name fits into a certificate's common name."""
    if not 0 < len(name.encode(errors="replace")) <= 64 or re.search("[\ud800-\udfff]", name):
        raise StartError("a name in a certificate has 1 to 64 bytes of UTF-8")


def subject(role: Role, name: str) -> x509.Name:
    check_name(name)
    return _name(role, name)


def holder(name: x509.Name) -> tuple[Role, str]:
    """Returns the role and the name in a certificate's subject."""
    try:
        (unit,) = name.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
        (common,) = name.get_attributes_for_oid(NameOID.COMMON_NAME)
        return Role(str(unit.value)), str(common.value)
    except ValueError:
        raise StartError(f"{name.rfc4514_string()} names no role, such as platform") from None


def _name(unit: str, common: str) -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, unit),
            x509.NameAttribute(NameOID.COMMON_NAME, common),
        ]
    )


def _draft(
    name: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, days: float
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    end = now + timedelta(days=days)
    return x509.CertificateBuilder(
        issuer, name, key, x509.random_serial_number(), min(now, end) - _BACKDATE, end
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _usage(*, authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=authority,
        crl_sign=authority,
        encipher_only=False,
        decipher_only=False,
    )


def _write_pair(path: Path, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> None:
    write_key(path.with_suffix(".key"), key)
    write(path, certificate.public_bytes(PEM), 0o644)


def write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write(path, secret, 0o600)


def write(path: Path, data: bytes, mode: int) -> None:
    """Replaces a file atomically, since a running daemon may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)

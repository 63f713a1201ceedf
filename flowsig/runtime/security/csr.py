"""Certificate signing requests and their answers, by which a host joins a domain."""

from __future__ import annotations

import hashlib
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from flowsig.runtime.errors import StartError
from flowsig.runtime.security import pki
from flowsig.runtime.security.revocation import read_revoked
from flowsig.runtime.security.tls import Files, Role

MAX_FILE_BYTES = 1 << 22


class Request(NamedTuple):
    """A signing request: who asks for a certificate, and for which key."""

    role: Role
    name: str
    key: ec.EllipticCurvePublicKey

    @classmethod
    def read(cls, data: bytes) -> Request:
        """Parses PEM. It takes only the name and the key, so nothing else asked for is granted."""
        try:
            request = x509.load_pem_x509_csr(data)
            key, is_signed = request.public_key(), request.is_signature_valid
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            raise StartError("that is not a signing request in PEM") from None
        if not is_signed:
            raise StartError("the request is not signed by its own key: it was changed on the way")
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp256r1":
            raise StartError("the request's key is not on the curve P-256; `sigmgr init` makes one")
        return cls(*pki.holder(request.subject), key)

    @property
    def fingerprint(self) -> str:
        form = serialization.PublicFormat.SubjectPublicKeyInfo
        digest = hashlib.sha256(self.key.public_bytes(serialization.Encoding.DER, form))
        return digest.digest()[:16].hex(":", 2)


def make_request(files: Files, role: Role, name: str) -> Request:
    """Writes a signing request, and first a key if the host has none."""
    if not files.key.exists():
        pki.write_key(files.key, pki.new_key())
    draft = x509.CertificateSigningRequestBuilder(pki.subject(role, name))
    data = draft.sign(pki.read_key(files.key), hashes.SHA256()).public_bytes(pki.PEM)
    pki.write(files.request, data, 0o644)
    return Request.read(data)


def refuse_another_holder(files: Files, role: Role, name: str) -> None:
    """Raises StartError if the host has a certificate or a request under another role or name."""
    if files.certificate.exists():
        path, found = (
            files.certificate,
            pki.holder(pki.read_certificates(files.certificate)[0].subject),
        )
    elif files.request.exists():
        path, found = files.request, Request.read(files.request.read_bytes())[:2]
    else:
        return
    if found != (role, name):
        raise StartError(f"{path} is that of {found[0]} {found[1]}; --force replaces it")


class Answer(NamedTuple):
    """What `sigmgr pki sign` prints: a certificate, the authorities, and any revocation list."""

    role: Role
    name: str
    certificate: x509.Certificate
    authorities: list[x509.Certificate]
    revoked: x509.CertificateRevocationList | None

    @classmethod
    def read(cls, data: bytes) -> Answer:
        listed = re.search(rb"-----BEGIN X509 CRL-----.*?-----END X509 CRL-----", data, re.S)
        try:
            certificate, *authorities = x509.load_pem_x509_certificates(data)
            revoked = x509.load_pem_x509_crl(listed[0]) if listed else None
        except (ValueError, x509.InvalidVersion):
            raise StartError("that is not what `sigmgr pki sign` prints") from None
        issuer = _issuer(certificate, authorities)
        key = issuer.public_key() if issuer else None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise StartError("the certificate comes without the authority that signed it")
        if revoked is not None and not revoked.is_signature_valid(key):
            raise StartError("the revocation list is not signed by the certificate's authority")
        return cls(*pki.holder(certificate.subject), certificate, authorities, revoked)

    def install(self, files: Files, *, force: bool) -> int:
        """Checks the answer and writes its files.

        Returns how many revocations were not taken over.
        """
        if (end := self.certificate.not_valid_after_utc) < datetime.now(UTC):
            raise StartError(f"by this host's clock, the certificate ended on {end:%F}; sign again")
        if self.certificate.public_key() != pki.read_key(files.key).public_key():
            raise StartError(f"the certificate is for another key than {files.key}")
        if Request.read(files.request.read_bytes())[:2] != (self.role, self.name):
            raise StartError(f"{files.request} does not ask for {self.role} {self.name}")
        trusted = pki.read_certificates(files.authority) if files.authority.exists() else []
        is_new_domain = _issuer(self.certificate, trusted) is None
        if is_new_domain:
            if trusted and not force:
                raise StartError(
                    f"this host is in another domain: {files.authority} does not hold the "
                    "certificate's authority; --force replaces it"
                )
            chain = b"".join(each.public_bytes(pki.PEM) for each in self.authorities)
            pki.write(files.authority, chain, 0o644)
        pki.write(files.certificate, self.certificate.public_bytes(pki.PEM), 0o644)
        return self._install_revoked(files.revoked, is_new_domain)

    def _install_revoked(self, path: Path, is_new_domain: bool) -> int:
        if self.revoked is None:
            return 0
        held = read_revoked(path) if path.exists() and not is_new_domain else []
        known, given = ({each.serial_number for each in one} for one in (held, self.revoked))
        # An old answer must not bring a revoked certificate back.
        if not known < given:
            return len(given - known)
        pki.write(path, self.revoked.public_bytes(pki.PEM), 0o644)
        return 0


def _issuer(
    certificate: x509.Certificate, authorities: list[x509.Certificate]
) -> x509.Certificate | None:
    for each in authorities:
        try:
            certificate.verify_directly_issued_by(each)
        except (ValueError, TypeError, InvalidSignature):
            continue
        return each
    return None

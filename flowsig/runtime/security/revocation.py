"""Reads a certificate revocation list. It is apart from `tls`, as `cryptography` loads slowly."""

from pathlib import Path

from cryptography import x509

from flowsig.runtime import privileges
from flowsig.runtime.errors import StartError


def read_revoked(path: Path) -> list[x509.RevokedCertificate]:
    """Returns the entries of a list in PEM. Raises StartError."""
    try:
        return list(x509.load_pem_x509_crl(privileges.read(path)))
    except OSError as error:
        raise StartError(f"{path}: {error.strerror}") from None
    except ValueError:
        raise StartError(f"{path} is not a revocation list in PEM") from None

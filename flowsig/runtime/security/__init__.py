"""Certificates and TLS.

Start at `tls`, which every daemon and client loads. `pki` is the domain's authority, `csr` enrols a
host with it, and `revocation` reads its list. Those three load `cryptography`, which is slow.
"""

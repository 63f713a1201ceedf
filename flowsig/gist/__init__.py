"""GIST (RFC 5971), the transport that carries signalling between platforms. It does no I/O.

Start with `node.py`, the protocol, which transportd runs. `api.py` is the service that it offers to
signald, and `messages.py` and `objects.py` are the codec. docs/gist.md says where it differs from
the RFC.
"""

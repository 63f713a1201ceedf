"""The daemon that runs GIST: it carries signald's opaque bytes between platforms.

The protocol itself is `flowsig.gist`. Start with `service.py`, which serves signald, and then
`network.py`, which gives the protocol its sockets and its clock.
"""

"""The signalling daemon, which sets services up across platforms, and its manager `sigmgr`.

Start with `service.py`, which explains the protocol and holds its state machine. `protocol/` has
the actions and does no I/O. `uni/` takes operators' requests, `adapters/` joins the protocol to
sockets, the disk and plugins, and `main.py` puts them together.
"""

"""The broker's API for its own domain's operators and platforms.

Start with `requests`, which authorises and dispatches. `server` has the connections.
"""

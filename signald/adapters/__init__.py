"""Joins the protocol to the outside: transportd, the store, DNS, plugins, brokers and metrics.

Start with `environment.py`, which gathers the others into the `Environment` that the protocol uses.
`guard.py` and `plugin_host.py` run as processes of their own.
"""

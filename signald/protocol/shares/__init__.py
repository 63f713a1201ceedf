"""Makes this platform carry out its share of each service.

Start with `reconciler.py`, which loads, activates and removes shares through the Platform API.
`dns.py` publishes their names, and `guard.py` blocks the traffic of those that are not loaded.
"""

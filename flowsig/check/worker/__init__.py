"""Runs a daemon's checks in processes of their own, so that none can stall the daemon.

Start with `pool`, the daemon's side. `main` is the process.
"""

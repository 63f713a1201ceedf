"""The coordinator's side of two-phase commit, which a service's first platform, its head, plays.

Start with `coordinator.py`, which takes a request to its reply. `commit.py` then repeats the
decision until every platform has confirmed it. `failover.py`, `repair.py` and `recovery.py` deal
with a dead platform, a damaged copy and a lost store.
"""

"""The coordinator's side of two-phase commit, which a service's first platform, its head, plays.

Start with `admission.py`, which checks a request, and `coordinator.py`, which takes it to its
reply. `commit.py` then repeats the decision until every platform has confirmed it. `failover.py`,
`repair.py` and `recovery.py` deal with a dead platform, a damaged copy and a lost store.
"""

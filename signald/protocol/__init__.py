"""The signalling protocol (NSLP): two-phase commit of services along their routes.

Nothing here does I/O. The clock, the network, the disk and the platform controller are reached
through `core.environment.Environment`, so the same code runs in the daemon and in a simulation.

Read the theory of operation in `signald.service` first, and then `node.py`, which builds the parts:

- `core/` has a service's state, the events, the service table, persistence and timers.
- `dispatch.py` checks each message from another platform, and hands it on.
- `head/` is the coordinator's side, `participant.py` the side of every other platform, and
  `prepare.py` the first phase, which both have in common.
- `terms.py` changes a platform's role when a replica of the head is promoted.
- `dry_run.py` asks the platforms whether they would take a generation, and changes nothing.
- `history.py` keeps earlier generations, and `rollback.py` goes back to one.
- `shares/` makes the platform and DNS match the records.
- `peers.py` and `digests.py` find the platforms that are down or that disagree.
"""

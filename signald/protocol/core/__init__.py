"""What the rest of the protocol is built on: state, events, the service table, disk and timers.

Start with `state.py`, which says what is kept for a service, and `events.py`, which says what can
happen to it. `table.py` holds the services and queues their events.
"""

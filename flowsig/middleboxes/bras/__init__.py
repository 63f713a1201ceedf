"""The BRAS, which ends subscribers' PPPoE sessions.

Start with `module`, the code for their data. `control` speaks PPPoE and PPP in the worker.
"""

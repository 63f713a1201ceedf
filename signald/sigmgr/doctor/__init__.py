"""`sigmgr doctor`: looks for what keeps a platform from working, and changes nothing.

Start with `run.py`, which calls the checks in the other modules. Each yields `Finding`s.
"""

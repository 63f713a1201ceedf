"""The life cycle of daemons.

`daemon` is the inside of one: start there. `supervisor` starts a group of them and restarts any
that dies. `control` has the start, stop and status commands, which find processes through
`pidfile`.
"""

"""Watches the tunnels, and chooses the path through a route's replicas.

Start with `paths`, which holds the link states and has the rule by which every platform chooses.
`sessions` has the probes of one link, and `links` the thread that sends them and writes the choice.
"""

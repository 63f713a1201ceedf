"""Finds the rule or the route that a packet matches.

Start with `ruleset`, which writes a few rules as code (`inline`) and many as tables
(`tuple_space`). `exact` looks up whole keys, and `lpm` the longest prefix.
"""

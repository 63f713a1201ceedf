"""The LoadBalancer.

Start with `module`. `maglev` is the consistent hash that picks a new flow's back end,
and `backends` reads them from the configuration.
"""

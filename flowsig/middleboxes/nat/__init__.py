"""The carrier-grade NAT.

Start with `module`. `mappings` is its table of ports, and `states` has their time-outs.
"""

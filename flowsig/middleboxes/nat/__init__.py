"""The carrier-grade NAT.

Start with `module`. `mappings` is its table of ports, and `states` has their time-outs.
`forwards` has the port forwards and static addresses.
"""

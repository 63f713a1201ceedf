"""The PM types that Flowsig ships, a module or a folder each. docs/pms.md describes them.

Start with `catalogue`, which lists them. `wire` is the smallest PM, and `firewall` a typical one.
"""

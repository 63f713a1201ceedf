"""Describes a route or an intent as a service file would, without all that is derived.

Start with `values`, which makes the description. `diff` compares two of them for `plan`, and `toml`
writes one for `export`.
"""

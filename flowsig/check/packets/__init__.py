"""Packets for the checker: sets of them with open fields, and single real ones.

Start with `templates`, the sets. `witnesses` picks a real packet out of one, and `text` writes and
reads it.
"""

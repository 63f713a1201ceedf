"""Reads and changes a packet's headers.

Start with `parse`, whose record every rule and PM goes by. `rewrite` changes addresses and ports
with their checksums, `gso` sizes the segments of a joined packet, and `stations` learns
Ethernet addresses.
"""

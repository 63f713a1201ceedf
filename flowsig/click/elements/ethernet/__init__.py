"""The link layer's elements.

Start with `frames`, for Ethernet headers and VLAN tags. `arp` and `ndp` resolve addresses, and
`neighbours` has what those two share.
"""

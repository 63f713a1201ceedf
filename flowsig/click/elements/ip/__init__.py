"""The elements for IPv4, IPv6 and ICMP.

Start with `checks`, which marks the IP header that the others need. `checksums` and `options` hold
no elements, only code that several share.
"""

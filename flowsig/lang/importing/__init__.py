"""Turns the rule sets that people have into the tables of a service file. See docs/import.md.

`iptables`, `nftables` and `cisco` read a text into the chains of `ruleset`. `walking` follows those
for one kind of packet, `nat` and `filtering` make PMs of what it finds, and `writing` prints them.
"""

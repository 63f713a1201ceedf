"""The programs that deal with IP fragments, which are never reassembled.

Start with `tracking`, which treats a later fragment like its first. `fragment` cuts up an IPv4
packet that is too big.
"""

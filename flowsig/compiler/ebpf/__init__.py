"""Turns IR into eBPF instructions, with no C compiler.

Start with `tc`, which has the code generator. `xdp` adapts it to XDP, and `partition` cuts a
program that is too large for the verifier.
"""

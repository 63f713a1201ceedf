"""The compiler: a small typed IR for packet code, and the back ends that run it.

PMs write IR through `ir.builder.Builder`, so start reading there. `ebpf` turns it into programs for
tc and XDP, and `interpreter` runs it in Python. `flowsig.symbolic` is the third back end.
"""

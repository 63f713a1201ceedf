"""The FlowMonitor, which exports flow records.

Start with `module`, which counts in the kernel. `ipfix` makes the messages.
"""

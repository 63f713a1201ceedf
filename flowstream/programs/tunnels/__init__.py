"""The tunnels' outer headers and seals. Start with `frames`, which shows a packet on the wire.

`sending` and `receiving` add and remove the headers in the program. `device` does the same through
the kernel's VXLAN device, for the packets that need the host's IP stack. All make the same bytes,
so each end of a tunnel chooses for itself, packet by packet.
"""

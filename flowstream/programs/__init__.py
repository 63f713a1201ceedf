"""The programs that run in the kernel, written in the IR. Start with `layout`, then `ingress`.

    NIC ----> ingress.from_nic ---+                   +--> egress --> send --> NIC or tunnels
                                  +--> a chain (PMs) -+      |
    tunnels > ingress.from_tunnel +       |  ^               +--> answers.icmp_error
                                          v  |               +--> fragments.fragment (IPv4)
                                  capture, redirect,         +--> recirculate (the worker)
                                  recirculate (copies)       +--> an appliance, and from there
                                                                  by `appliance` to the chain

A fragment that comes before its first goes from a dispatcher to `reordering`, and back later. On a
NIC with XDP, `xdp` stands ahead of all this, with the chains that can run there. What no share
takes goes to `answers.neighbour` on a NIC with claimed addresses, and otherwise to the host.

`chain` generates a program from a share's PMs. The others, which `shared` lists, are loaded once.
They hand a packet on by tail calls, and what they know of it through `layout.STATE`, which has one
row for each CPU.
"""

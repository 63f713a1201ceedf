"""What runs in the kernel, in the IR.

    NIC ----> arrive.from_nic ---+                   +--> leave --> NIC or tunnel
                                 +--> a chain (PMs) -+      |
    tunnel -> arrive.from_tunnel +       |  ^               +--> answer (ICMP)
                                         v  |               +--> split (IPv4 fragments)
                                 capture, redirect          +--> detour (the worker)
                                 detour (parse, copies)     +--> an appliance, and from there
                                                                 by `appliance` to the chain

A fragment that comes before its first goes from a dispatcher to `reordering`, and back later.

On a NIC with XDP, `express` stands ahead of all this, with the chains that can run there.

What no share takes goes to `neighbour`, on a NIC with claimed addresses, and else to the host.

A chain is generated from a share's PMs; the other programs are loaded once. They hand a packet on
by tail calls, and what they know of it through one row of `tables.STATE` for each CPU.
"""

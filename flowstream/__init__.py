"""The platform daemon: it loads each share of a service into the kernel as eBPF.

Start with `controller`, which answers the Platform API for `main`. `dataplane` owns all that is in
the kernel. Below it, `shares` installs and removes shares, `maps` keeps the pinned maps, `programs`
writes the eBPF that reads them, and `host` talks to the host's network. To follow a packet, start
with `programs`.
"""

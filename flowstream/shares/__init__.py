"""Installs and removes shares. A share is this platform's part of one generation of a service.

Start with `share`, which works out what a share needs, and then `installer`, which reserves all
that and writes it. `loader` compiles and loads the chain, and `saved` stores the share for a
restart. `slow_path` and `worker` do for PMs what eBPF cannot.
"""

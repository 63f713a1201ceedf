"""Builds, in network namespaces, the network that a service's file or a topology describes.

`plan` (for FPRs) or `domains` (for a `topology`) works out the nodes, as the types in `record`.
Start at `lifecycle`, which builds them with `network`, `configuration` and `programs`. `kernel` has
the system calls.
"""

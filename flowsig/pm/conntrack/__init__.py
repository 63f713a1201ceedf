"""Connection tracking, shared by the Firewall, the LoadBalancer, the FlowCache and redirects.

A platform has one table of connections. Each PM has a zone in it, as in Linux's conntrack, so an
idle PM takes no memory and equal chains share one program.

Start with `tracker`, which is what a PM calls. `tables` has the layouts, `tcp` the state machine,
`allocation` finds a slot for a connection, and `records` reads connections in a portable form.
"""

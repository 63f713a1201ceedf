"""Lets routers find the replica of a head or a tail that carries the traffic.

Start with `roles`, which follows the path. `keepalived` runs VRRP for the floating addresses, and
`bird` BGP for the routes; each is a `speaker`. `cables` tests an outer NIC, and announces
claimed addresses on it.
"""

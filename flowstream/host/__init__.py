"""The host's network, as far as Flowsig reads it or hooks into it. It knows nothing of shares.

Start with `network`, the cached view of links, addresses and routes that `netlink` fills. `hooks`
and `xdp` attach the dispatchers, and `tunnel_device` makes the device for all tunnels. `nftables`
and `protection` keep the host from forwarding what it must not.
"""

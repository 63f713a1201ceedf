"""WireGuard under the encrypted tunnels. Start at `carriers`.

Each of the host's keys has a device and a UDP port of its own. A change of a device's key would end
its sessions, so a renewal makes a second device, and a new generation moves the traffic to it.
"""

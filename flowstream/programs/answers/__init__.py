"""What the platform answers itself: ICMP errors, ARP and neighbour discovery, and probes."""

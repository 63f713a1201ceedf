"""Names for numbers. They are fixed here, so that a pattern means the same on every host."""

ICMP, TCP, UDP, DCCP, ICMP6, SCTP, UDPLITE = 1, 6, 17, 33, 58, 132, 136

# A word may stand for several protocols; `transp` stands for any.
PROTOCOLS: dict[str, tuple[int, ...]] = {
    "icmp": (ICMP,),
    "igmp": (2,),
    "ipip": (4,),
    "tcp": (TCP,),
    "udp": (UDP,),
    "dccp": (DCCP,),
    "gre": (47,),
    "esp": (50,),
    "ah": (51,),
    "icmp6": (ICMP6,),
    "icmpv6": (ICMP6,),
    "ospf": (89,),
    "pim": (103,),
    "vrrp": (112,),
    "sctp": (SCTP,),
    "udplite": (UDPLITE,),
    "tcpudp": (TCP, UDP),
    "transp": (),
}
WITH_PORTS = frozenset({TCP, UDP, DCCP, SCTP, UDPLITE})

PORTS = {
    "echo": 7,
    "discard": 9,
    "daytime": 13,
    "chargen": 19,
    "ftp-data": 20,
    "ftp": 21,
    "ssh": 22,
    "telnet": 23,
    "smtp": 25,
    "dns": 53,
    "domain": 53,
    "bootps": 67,
    "bootpc": 68,
    "tftp": 69,
    "finger": 79,
    "http": 80,
    "www": 80,
    "pop3": 110,
    "sunrpc": 111,
    "auth": 113,
    "nntp": 119,
    "ntp": 123,
    "netbios-ns": 137,
    "netbios-dgm": 138,
    "netbios-ssn": 139,
    "imap": 143,
    "snmp": 161,
    "snmp-trap": 162,
    "bgp": 179,
    "irc": 194,
    "imap3": 220,
    "ldap": 389,
    "https": 443,
    "rip": 520,
    "route": 520,
    "submission": 587,
    "ldaps": 636,
    "imaps": 993,
    "pop3s": 995,
    "pptp": 1723,
    "nfs": 2049,
    "sip": 5060,
}

TCP_FLAGS = {"fin": 1, "syn": 2, "rst": 4, "psh": 8, "ack": 16, "urg": 32}

ETHER_GROUP_BIT = 1 << 40
"""It is set in an Ethernet address that stands for many stations."""
ETHER_TYPES = {"ip": 0x0800, "arp": 0x0806, "rarp": 0x8035, "ip6": 0x86DD}

ICMP_TYPES = {
    "echo-reply": 0,
    "unreachable": 3,
    "sourcequench": 4,
    "redirect": 5,
    "echo": 8,
    "routeradvert": 9,
    "routersolicit": 10,
    "timeexceeded": 11,
    "parameterproblem": 12,
    "timestamp": 13,
    "timestamp-reply": 14,
    "inforeq": 15,
    "inforeq-reply": 16,
    "maskreq": 17,
    "maskreq-reply": 18,
}

ICMP6_TYPES = {
    "unreachable": 1,
    "toobig": 2,
    "timeexceeded": 3,
    "parameterproblem": 4,
    "echo": 128,
    "echo-reply": 129,
    "routersolicit": 133,
    "routeradvert": 134,
    "neighborsolicit": 135,
    "neighboradvert": 136,
    "redirect": 137,
}

IN_RELATIONS = {
    **dict.fromkeys(("icmptype", "icmp6type"), 0),
    **dict.fromkeys(("icmpcode", "icmp6code"), 1),
    "tcpflags": 13,
    **{f"tcp-{name}": bit for name, bit in TCP_FLAGS.items()},
    "tcp-push": 8,
    "tcp-ece": 64,
    "tcp-cwr": 128,
    **{f"icmp-{name.replace('-', '')}": number for name, number in ICMP_TYPES.items()},
    "icmp-unreach": 3,
    "icmp-timxceed": 11,
    "icmp-paramprob": 12,
    "icmp-tstamp": 13,
    "icmp-tstampreply": 14,
    "icmp-ireq": 15,
    "icmp-ireqreply": 16,
    "icmp-maskreply": 18,
    **{f"icmp6-{name.replace('-', '')}": number for name, number in ICMP6_TYPES.items()},
    "icmp6-destinationunreach": 1,
    "icmp6-packettoobig": 2,
    "icmp6-multicastlistenerquery": 130,
    "icmp6-multicastlistenerreportv1": 131,
    "icmp6-multicastlistenerdone": 132,
    "icmp6-multicastlistenerreportv2": 143,
}
"""tcpdump's names for offsets and values, as in `icmp[icmptype] == icmp-echo`."""

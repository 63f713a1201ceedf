"""A PPPoE client made of scapy's frames."""

from scapy.layers import ppp
from scapy.layers.l2 import Ether


class Subscriber:
    """`exchange(frame, count)` sends a frame, and gives the frames that answer it."""

    def __init__(self, exchange, mac="02:00:00:00:aa:01"):
        self._exchange, self.mac = exchange, mac
        self.bras, self.session, self.address = "ff:ff:ff:ff:ff:ff", 0, None

    def discovery(self, code, service=b""):
        tags = [
            ppp.PPPoETag(tag_type=kind, tag_value=value)
            for kind, value in ((0x101, service), (0x103, b"mine"))
        ]
        header = ppp.PPPoED(code=code, sessionid=self.session)
        return Ether(src=self.mac, dst=self.bras) / header / ppp.PPPoED_Tags(tag_list=tags)

    def frame(self, protocol, payload):
        header = ppp.PPPoE(sessionid=self.session) / (protocol.to_bytes(2) + bytes(payload))
        return Ether(src=self.mac, dst=self.bras, type=0x8864) / header

    def ask(self, packet, count):
        answers = [Ether(each) for each in self._exchange(bytes(packet), count)]
        assert len(answers) == count and all(each.dst == self.mac for each in answers)
        return answers

    def discover(self):
        self.bras, self.session = "ff:ff:ff:ff:ff:ff", 0
        (offer,) = self.ask(self.discovery(0x09), 1)
        assert offer[ppp.PPPoED].code == 0x07
        self.bras = offer.src
        (confirmation,) = self.ask(self.discovery(0x19), 1)
        tags = {each.tag_type: each.tag_value for each in confirmation[ppp.PPPoED_Tags].tag_list}
        assert confirmation[ppp.PPPoED].code == 0x65 and tags[0x103] == b"mine"
        self.session = confirmation[ppp.PPPoED].sessionid

    def link(self, mru=1492):
        options = [ppp.PPP_LCP_MRU_Option(max_recv_unit=mru), ppp.PPP_LCP_Magic_Number_Option()]
        options[1].magic_number = 5
        request = ppp.PPP_LCP_Configure(code=1, id=9, options=options)
        ack, theirs = self.ask(self.frame(0xC021, request), 2)
        assert (ack[ppp.PPP_LCP_Configure].code, ack[ppp.PPP_LCP_Configure].id) == (2, 9)
        self._acknowledge(0xC021, theirs)

    def log_in(self, user, password, count=1):
        request = ppp.PPP_PAP_Request(id=1, username=user, password=password)
        return self.ask(self.frame(0xC023, request), count)[0][ppp.PPP_PAP_Response].code == 2

    def configure(self):
        wishes = [ppp.PPP_IPCP_Option_IPAddress(data="0.0.0.0")]
        nak, theirs = self.ask(self.frame(0x8021, ppp.PPP_IPCP(code=1, id=1, options=wishes)), 2)
        assert nak[ppp.PPP_IPCP].code == 3
        self._acknowledge(0x8021, theirs)
        given = nak[ppp.PPP_IPCP].options[:1]
        (ack,) = self.ask(self.frame(0x8021, ppp.PPP_IPCP(code=1, id=2, options=given)), 1)
        assert ack[ppp.PPP_IPCP].code == 2
        self.address = given[0].data

    def connect(self, *credentials, mru=1492):
        self.discover()
        self.link(mru)
        assert not credentials or self.log_in(*credentials)
        self.configure()
        return self

    def _acknowledge(self, protocol, request):
        packet = request.original[22 : 20 + request[ppp.PPPoE].len]
        assert packet[0] == 1
        self.ask(self.frame(protocol, b"\2" + packet[1:]), 0)

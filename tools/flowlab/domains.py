"""Works out the nodes of a topology and their configuration, without changing the machine."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from flowlab import configuration
from flowlab.configuration import Sections, Setting
from flowlab.plan import CONTROL_NIC, HostAddress
from flowlab.record import Lab, LabNode, Nic, Route
from flowlab.topology import Link, Provider, Topology
from flowsig.runtime.security import pki
from flowsig.runtime.security.tls import Role

NAT_PORTS = "10000-29999"

_NNI_PORT = 50002
_EDGE_NIC, _PUBLIC_NIC = "lan0", "ext0"
_ETCD_CLIENTS, _ETCD_PEERS = 2379, 2380


def _edge_addresses(number: int) -> dict[int, str]:
    return {4: f"100.127.0.{number}", 6: f"fd00:1ab::{number}"}


class Domains:
    """The nodes, links and addresses of all providers in a topology."""

    def __init__(
        self, topology: Topology, client: dict[int, HostAddress], server: dict[int, HostAddress]
    ) -> None:
        self._topology = topology
        self.nodes: dict[str, LabNode] = {}
        self._offers: dict[str, Sections] = {}
        """The [nic] sections of each platform."""
        self._members: dict[str, list[str]] = {}
        self._nics, self._segments = count(1), count(1)
        for number, provider in enumerate(topology.providers, 1):
            self._add_provider(number, provider)
        for number, peering in enumerate(topology.peerings, 1):
            self._add_peering(number, peering)
        self._add_edge("client", topology.client, client, 1)
        self._add_edge("server", topology.server, server, 2)

    def _nic(self, node: str, name: str, segment: int, *addresses: str) -> None:
        self.nodes[node].nics[name] = Nic(next(self._nics), segment, list(addresses))

    def _cable(self, *ends: tuple[str, str, str]) -> None:
        """Links two nodes. Each end is a node, its new NIC and that NIC's address."""
        segment = next(self._segments)
        for (node, nic, address), far in zip(ends, reversed(ends), strict=True):
            self._nic(node, nic, segment, address)
            self.nodes[node].routes.append(Route(far[2], nic, address))

    def _add_provider(self, number: int, provider: Provider) -> None:
        is_first = self._topology.client[0] in provider.platforms
        brokers = [f"{provider.name}-broker{each or ''}" for each in (0, *range(2, 8))]
        operator = "operator" if is_first else f"{provider.name}-operator"
        members = self._members[provider.name] = [
            *provider.platforms,
            *brokers[: provider.brokers],
            operator,
        ]
        control = next(self._segments)
        for host, name in enumerate(members, 1):
            address = f"10.{number}.0.{host}"
            port = _NNI_PORT * (name in provider.platforms)
            self.nodes[name] = LabNode(name, address, port, is_broker=name in brokers)
            self._nic(name, CONTROL_NIC, control, address)
            self.nodes[name].routes.append(Route(f"10.{number}.0.0/24", CONTROL_NIC, address))
        for index, link in enumerate(provider.links):
            net, host = divmod(2 * index, 250)
            one, other = (f"10.{number}.{net + 1}.{host + each}" for each in (1, 2))
            self._cable(
                self._offer(link.one, one, "neighbours", link.other, link),
                self._offer(link.other, other, "neighbours", link.one, link),
            )
        for index, lan in enumerate(provider.lans):
            self._add_lan(f"10.{number}.{100 + index}", lan)
        self._add_brokers(number, provider)

    def _add_lan(self, net: str, platforms: list[str]) -> None:
        segment = next(self._segments)
        for host, name in enumerate(platforms, 1):
            node, address = self.nodes[name], f"{net}.{host}"
            nic, others = f"net{len(node.nics)}", " ".join(e for e in platforms if e != name)
            self._nic(name, nic, segment, address)
            node.routes.append(Route(f"{net}.0/24", nic, address))
            offer: dict[str, object] = {"address": address, "neighbours": others}
            self._offers.setdefault(name, {})[f"nic {nic}"] = offer

    def _offer(
        self, platform: str, address: str, key: str, name: str, link: Link
    ) -> tuple[str, str, str]:
        nic = f"net{len(self.nodes[platform].nics)}"
        offer: dict[str, object] = {
            "address": address,
            key: f"{name}/{link.delay:g}/{link.bandwidth:f}",
        }
        self._offers.setdefault(platform, {})[f"nic {nic}"] = offer
        return platform, nic, address

    def _brokers(self, provider: Provider) -> list[LabNode]:
        return [
            self.nodes[each] for each in self._members[provider.name] if self.nodes[each].is_broker
        ]

    def _add_brokers(self, number: int, provider: Provider) -> None:
        brokers = self._brokers(provider)
        cluster = ",".join(f"{each.label}=http://{each.address}:{_ETCD_PEERS}" for each in brokers)
        for node in brokers if len(brokers) > 1 else ():
            clients, peers = (
                f"http://{node.address}:{port}" for port in (_ETCD_CLIENTS, _ETCD_PEERS)
            )
            node.etcd = [
                f"--name={node.label}",
                f"--initial-cluster={cluster}",
                *(f"--{each}-client-urls={clients}" for each in ("listen", "advertise")),
                *(f"--{each}-peer-urls={peers}" for each in ("listen", "initial-advertise")),
            ]
        if len(self._topology.providers) == 1 or not brokers:
            return
        exchange = self.nodes.setdefault("exchange", LabNode("exchange", forwards=True))
        segment, gateway, nic = next(self._segments), f"203.0.113.{8 * number}", f"eth{number}"
        self._nic("exchange", nic, segment, gateway)
        for host, node in enumerate(brokers, 8 * number + 1):
            address = f"203.0.113.{host}"
            self._nic(node.label, _PUBLIC_NIC, segment, address)
            exchange.routes.append(Route(address, nic, gateway))
            node.routes.append(Route(gateway, _PUBLIC_NIC, address))
            node.routes.append(Route("203.0.113.0/24", _PUBLIC_NIC, address, gateway))

    def _add_peering(self, number: int, peering: Link) -> None:
        router = f"router{number}"
        self.nodes[router] = LabNode(router, forwards=True)
        sides = ((peering.one, peering.other, 1, 5), (peering.other, peering.one, 5, 1))
        for index, (platform, far, own, other) in enumerate(sides):
            address, gateway, peer = (f"100.64.{number}.{each}" for each in (own, own + 1, other))
            provider = self._topology.provider_of(far).name
            _, nic, _ = end = self._offer(platform, address, "providers", provider, peering)
            self._cable(end, (router, f"eth{index}", gateway))
            self.nodes[platform].routes.append(Route(peer, nic, address, gateway))

    def _add_edge(
        self, host: str, platforms: list[str], addresses: dict[int, HostAddress], number: int
    ) -> None:
        """Puts a host behind its platforms. If there are several, its gateways float."""
        gateways = _edge_addresses(number)
        segment, node = next(self._segments), self.nodes.setdefault(host, LabNode(host))
        self._nic(host, "eth0", segment, *(str(each.ip) for each in addresses.values()))
        for version, address in addresses.items():
            own, gateway = str(address.ip), gateways[version]
            everywhere = "0.0.0.0/0" if version == 4 else "::/0"
            node.routes += [Route(gateway, "eth0", own), Route(everywhere, "eth0", own, gateway)]
        floats = len(platforms) > 1
        for rank, platform in enumerate(platforms, 1):
            mine, routes = _edge_addresses(number + 2 * rank * floats), self.nodes[platform].routes
            nic = _EDGE_NIC if _EDGE_NIC not in self.nodes[platform].nics else "lan1"
            self._nic(platform, nic, segment, *mine.values())
            for version, address in addresses.items():
                routes.append(Route(str(address.ip), nic, mine[version]))
                if address.network.num_addresses > 1:
                    routes.append(Route(str(address.network), nic, mine[version], str(address.ip)))
            prefixes = " ".join(str(each.network) for each in addresses.values())
            offer: dict[str, object] = {"address": mine[4], "prefixes": prefixes}
            if floats:
                offer["floating"] = " ".join(gateways.values())
                others = (_edge_addresses(number + 2 * e + 2)[4] for e in range(len(platforms)))
                routes += [Route(each, nic, mine[4]) for each in others if each != mine[4]]
                node.routes.append(Route(mine[4], "eth0", str(addresses[4].ip)))
            self._offers.setdefault(platform, {})[f"nic {nic}"] = offer

    def write(self, lab: Lab, extra: Sequence[Setting]) -> None:
        """Writes each node's configuration and certificates."""
        for provider in self._topology.providers:
            self._write_provider(lab, provider, extra)
        for node in self.nodes.values():
            if not node.is_platform:
                # Without this file, a command run there would read the machine's own.
                configuration.write_file(
                    lab.folder(node) / "sigmgr.conf", configuration.paths(lab, node)
                )

    def _authority_folder(self, lab: Lab, provider: Provider) -> Path:
        return lab.folder(self.nodes[self._members[provider.name][-1]]) / "pki"

    def _write_provider(self, lab: Lab, provider: Provider, extra: Sequence[Setting]) -> None:
        authority = pki.Authority.create(self._authority_folder(lab, provider))
        addresses = " ".join(each.address for each in self._brokers(provider))
        asking: Sections = {"broker": {"addresses": addresses}} if addresses else {}
        tenants: set[str] = set()
        for name in self._members[provider.name]:
            node, folder = self.nodes[name], lab.folder(self.nodes[name])
            authority.issue(Role.ADMIN, "operator", folder / "pki/operator.pem")
            head = node if node.is_platform else self.nodes[provider.platforms[0]]
            reaching: dict[str, object] = {"service-api-addr": head.address}
            configuration.write_operator_file(folder, reaching, asking)
            if node.is_platform:
                authority.issue(Role.PLATFORM, name, folder / "pki/platform.pem")
                sections = configuration.platform_sections(lab, name, ())
                sections["flowstream"]["claim-ports"] = NAT_PORTS
                sections |= asking | self._offers.get(name, {})
                configuration.write_file(folder / "sigmgr.conf", sections, name, extra)
            elif node.is_broker:
                authority.issue(Role.BROKER, provider.name, folder / "pki/broker.pem")
                sections = self._broker_sections(lab, provider, node)
                written = configuration.write_file(
                    folder / "svcbrokerd.conf", sections, name, extra
                )
                tenants |= written.tenants.keys()
        for name in tenants if self._topology.client[0] in provider.platforms else ():
            authority.issue(Role.TENANT, name, lab.tenant_folder(name) / "pki/operator.pem")
            configuration.write_operator_file(lab.tenant_folder(name), reaching, asking)

    def _prefixes(self, provider: Provider) -> str:
        """Returns the prefixes of the end points behind a provider's platforms."""
        offers = (self._offers.get(name, {}) for name in provider.platforms)
        nics = (nic for each in offers for nic in each.values())
        return " ".join(str(nic["prefixes"]) for nic in nics if "prefixes" in nic)

    def _broker_sections(self, lab: Lab, provider: Provider, node: LabNode) -> Sections:
        folder, paths = lab.folder(node), configuration.paths(lab, node)
        own: dict[str, object] = {
            "provider": provider.name,
            "address": node.address,
            "log": folder / "log/svcbrokerd.log",
        }
        if node.etcd:
            members = self._brokers(provider)
            own["etcd"] = " ".join(f"http://{each.address}:{_ETCD_CLIENTS}" for each in members)
        sections: Sections = {"svcbrokerd": own, "sigmgr": paths["sigmgr"]}
        sections["signald"] = {
            "authority": folder / "pki/authority.pem",
            "certificate": folder / "pki/broker.pem",
        }
        if _PUBLIC_NIC in node.nics:
            own["inter-as-address"] = node.nics[_PUBLIC_NIC].addresses[0]
        for other in self._topology.providers:
            if other is not provider and (peers := self._brokers(other)):
                sections[f"peer {other.name}"] = {
                    "addresses": " ".join(each.nics[_PUBLIC_NIC].addresses[0] for each in peers),
                    "authority": self._authority_folder(lab, other) / "authority.pem",
                    "prefixes": self._prefixes(other),
                }
        return sections

"""The keys of every configuration file. docs/configuration.md says what each does."""

import os
import re
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from flowsig.runtime import privileges
from flowsig.runtime.errors import StartError
from flowsig.runtime.ini import Address, Addresses, IniFile, Port, Prefixes, words
from flowsig.text import split_port, suggestion

PKI_DIR = Path("/etc/flowsig/pki")


class _Section(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    """A section of a file. Each field is a key, with dashes in place of underscores."""


class NslpSection(_Section, frozen=True):
    platform_id: str = ""
    change_nslp_api_port: Port = 50000
    """Has no effect: transportd serves signald on `transport_socket`."""


class SignaldSection(_Section, frozen=True):
    """The keys of [signald]. Clients read their target and their certificates from it too."""

    service_api_addr: Address = "127.0.0.1"
    service_api_port: Port = 50001
    sigmgr_api_addr: Address = "127.0.0.1"
    sigmgr_api_port: Port = 50002
    security: Literal["tls", "none"] = "tls"
    authority: Path = PKI_DIR / "authority.pem"
    revoked: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    log: Path = Path("/var/signald.log")
    plugin_platform: Path | None = None
    plugin_notify: Path | None = None
    plugin_routing: Path | None = None
    plugin_timeout: float = 5.0
    service_class: str = ""
    resourced_class: str = ""
    audit_log: Path | None = None
    key_log: Path | None = None
    admin_heads: tuple[str, ...] = ()
    request_rate: int = 10_000


class TransportdSection(_Section, frozen=True):
    log: Path = Path("/var/transportd.log")


def _port_ranges(text: str) -> tuple[tuple[int, int], ...]:
    ranges = []
    for word in words(text):
        found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", word)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 0 < first <= last < 65536:
            raise ValueError("is not a list of ports and ranges, such as 80 8000-8999")
        ranges.append((first, last))
    return tuple(ranges)


def _protected_nics(text: str) -> tuple[str, ...]:
    for word in words(text):
        if word == "lo" or not re.fullmatch(r"(?:(?![/:*])[!-~]){1,15}", word):
            raise ValueError(f"is not a list of NICs that can be protected, because of {word!r}")
    return words(text)


def _as_number(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,10}", text) and 0 < int(text) < 2**32):
        raise ValueError("is not an AS number")
    return int(text)


def _bgp_neighbours(text: str) -> tuple[tuple[str, str, int], ...]:
    try:
        parts = (word.split("/") for word in words(text))
        return tuple((nic, str(ip_address(at)), _as_number(number)) for nic, at, number in parts)
    except ValueError:
        raise ValueError("is not a list of NIC/ADDRESS/AS, such as lan0/10.0.0.9/64513") from None


class FlowstreamSection(_Section, frozen=True):
    """The keys of [flowstream], which configure the data plane."""

    log: Path = Path("/var/flowstream.log")
    packet_log: Path | None = None
    packet_syslog: bool = False
    start: Literal["auto", "yes", "no"] = "auto"
    socket: Path | None = None
    pin_dir: Path = Path("/sys/fs/bpf/flowsig")
    tunnel_port: Port = msgspec.field(default=4789, name="vxlan-port")
    encapsulation: Literal["program", "device"] = "program"
    wire_nics: tuple[str, ...] = ()
    appliance_nics: tuple[str, ...] = ()
    xdp_nics: tuple[str, ...] = ()
    collectors: Prefixes = ()
    tenant_memory: int = 256
    connections: int = 0
    hook: Literal["auto", "tc"] = "auto"
    protect: Annotated[tuple[str, ...], _protected_nics] = ()
    claim_addresses: Prefixes = ()
    claim_ports: Annotated[tuple[tuple[int, int], ...], _port_ranges] = ()
    wireguard_ports: Annotated[tuple[tuple[int, int], ...], _port_ranges] = ((4800, 4831),)
    replication: bool = True
    replication_port: Port = 3780
    key_lifetime: float = 7 * 86_400.0
    bgp_as: Annotated[int, _as_number] = 0
    bgp_neighbours: Annotated[tuple[tuple[str, str, int], ...], _bgp_neighbours] = ()
    bgp_password_file: Path | None = None

    @property
    def packet_log_file(self) -> Path | None:
        """Where logged packets go, or None for syslog."""
        return None if self.packet_syslog else self.packet_log or self.log.with_name("packets.log")


class SigmgrSection(_Section, frozen=True):
    run_dir: Path = Path("/run/flowsig")
    state_dir: Path = Path("/var/lib/flowsig")
    log: Path = Path("/var/sigmgr.log")
    user: str = privileges.DEFAULT_USER
    log_level: Literal["debug", "info", "warning", "error"] = "info"


class MetricsSection(_Section, frozen=True):
    serve: bool = False
    address: Address = "127.0.0.1"
    signald_port: Port = 19501
    transportd_port: Port = 19502
    flowstream_port: Port = 19503
    svcbrokerd_port: Port = 19504
    max_services: int = 1000


def _heads(text: str) -> tuple[tuple[str, int], ...]:
    found = []
    for word in words(text):
        address, port = split_port(word)
        try:
            is_port = port and re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536
            if (port is not None or word.endswith("]:")) and not is_port:
                raise ValueError
            found.append((str(ip_address(address)), int(port or 0)))
        except ValueError:
            raise ValueError("is not a list of ADDRESS, ADDRESS:PORT or [ADDRESS]:PORT") from None
    return tuple(found)


class SvcmgrdSection(_Section, frozen=True):
    heads: Annotated[tuple[tuple[str, int], ...], _heads] = ()
    """The port 0 stands for `service-api-port`."""
    history: Path | None = None


class DnsSection(_Section, frozen=True, kw_only=True):
    """The keys of [dns]: the server that a platform sends dynamic updates to."""

    server: Address
    port: Port = 53
    zone: str
    key_name: str
    key_file: Path
    key_algorithm: Literal["hmac-sha256", "hmac-sha384", "hmac-sha512"] = "hmac-sha256"


class TenantSection(_Section, frozen=True):
    """The keys of a [tenant NAME] section: what that tenant may use, and how much."""

    nics: tuple[str, ...] = ()
    prefixes: Prefixes = ()
    hostnames: tuple[str, ...] = ()
    heads: tuple[str, ...] = ()
    max_services: int = 1000
    max_pms: int = 10_000
    max_set_entries: int = 1_000_000
    request_rate: int = 1000
    pm_types: tuple[str, ...] = ("Firewall", "IDS", "Mirror", "NAT")
    max_bandwidth: float = 1000.0


def _cycles(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,18}(\.[0-9]+)?([eE]\+?[0-9]{1,2})?", text):
        raise ValueError("is not a number of cycles a second, such as 4e9")
    return float(text)


def _price(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise ValueError("is not a price, such as 0.25")
    return float(text)


def _load(text: str) -> float | None:
    return None if text.lower() == "measured" else _cycles(text)


def adjacency(word: str) -> tuple[str, tuple[float, ...]]:
    """Splits NAME[/DELAY-MS[/MBIT]] into the name and the numbers that are given."""
    name, *figures = word.split("/")
    is_number = re.compile(r"[0-9]{0,12}\.?[0-9]+([eE][-+]?[0-9]{1,2})?").fullmatch
    if not name or len(figures) > 2 or not all(map(is_number, figures)):
        raise ValueError(f"is not a list of NAME[/DELAY-MS[/MBIT]], because of {word!r}")
    return name, tuple(map(float, figures))


def _adjacencies(text: str) -> tuple[str, ...]:
    for word in words(text):
        adjacency(word)
    return words(text)


_Trait = Literal["addresses", "ports", "options", "payload"]


def _traits(text: str) -> tuple[str, ...]:
    if not set(words(text.lower())) <= set(get_args(_Trait)):
        raise ValueError(f"is not a list of {', '.join(get_args(_Trait))}")
    return words(text.lower())


def _urls(text: str) -> tuple[str, ...]:
    for word in words(text):
        found = re.fullmatch(r"https?://(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})/?", word)
        if not found or not 0 < int(found[1]) < 65536:
            raise ValueError("is not a list of URLs such as https://192.0.2.7:2379")
    return words(text)


class BrokerSection(_Section, frozen=True):
    """The keys of [broker]: where a platform registers, and where an operator asks."""

    addresses: Addresses = ()
    port: Port = 50010
    capacity: Annotated[float, _cycles] = 0.0
    load: Annotated[float | None, _load] = 0.0
    """It is None if the platform is to measure its load."""
    passes: str = ""
    changes: Annotated[tuple[_Trait, ...], _traits] = ()


class NicSection(_Section, frozen=True, kw_only=True):
    address: Address
    prefixes: Prefixes = ()
    neighbours: Annotated[tuple[str, ...], _adjacencies] = ()
    providers: Annotated[tuple[str, ...], _adjacencies] = ()
    floating: Addresses = ()


class SvcbrokerdSection(_Section, frozen=True):
    """The keys of [svcbrokerd], the broker's own section."""

    provider: str = ""
    address: Address = "127.0.0.1"
    port: Port = 50010
    inter_as_address: Address = ""
    inter_as_port: Port = 50011
    etcd: Annotated[tuple[str, ...], _urls] = ()
    etcd_authority: Path | None = None
    etcd_certificate: Path | None = None
    etcd_key: Path | None = None
    etcd_compaction: bool = True
    etcd_max_request_bytes: int = 3 << 19
    lost_after: float = 3.0
    log: Path = Path("/var/svcbrokerd.log")
    inter_as_trace: bool = False
    lease: float = 30.0
    cycle_price: Annotated[float, _price] = 1.0
    bandwidth_price: Annotated[float, _price] = 0.001
    plugin_policy: Path | None = None


class PeerSection(_Section, frozen=True, kw_only=True):
    """The keys of a [peer NAME] section: another provider's brokers, and what they may book."""

    addresses: Addresses
    port: Port = 50011
    authority: Path
    revoked: Path | None = None
    prefixes: Prefixes = ()
    borders: Prefixes = ()
    pm_types: tuple[str, ...] = ("Firewall", "IDS", "NAT")
    max_services: int = 100
    max_bandwidth: float = 10_000.0
    max_cycles: Annotated[float, _cycles] = 1e10
    max_comparisons: int = 4
    encrypt: bool = True
    request_rate: int = 1000


class Settings(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    """A whole configuration file.

    All have this format, and a program reads the sections it needs.
    """

    path: Path | None = None
    is_broker: bool = False
    change_nslp: NslpSection = NslpSection()
    signald: SignaldSection = SignaldSection()
    transportd: TransportdSection = TransportdSection()
    flowstream: FlowstreamSection = FlowstreamSection()
    sigmgr: SigmgrSection = SigmgrSection()
    metrics: MetricsSection = MetricsSection()
    svcmgrd: SvcmgrdSection = SvcmgrdSection()
    dns: DnsSection | None = None
    broker: BrokerSection = BrokerSection()
    svcbrokerd: SvcbrokerdSection = SvcbrokerdSection()
    tenants: dict[str, TenantSection] = {}
    nics: dict[str, NicSection] = {}
    peers: dict[str, PeerSection] = {}

    @property
    def platform_id(self) -> str:
        return self.change_nslp.platform_id

    @property
    def starts_flowstream(self) -> bool:
        """A platform plugin takes flowstream's place, unless it is flowstream's own."""
        if self.flowstream.start != "auto":
            return self.flowstream.start == "yes"
        plugin = self.signald.plugin_platform
        return plugin is None or plugin.name == "flowstream_exec.py"

    @property
    def platform_socket(self) -> Path:
        """Where flowstream serves the Platform API."""
        return self.flowstream.socket or self.sigmgr.run_dir / "flowstream.sock"

    @property
    def transport_socket(self) -> Path:
        """Where transportd serves GIST's API to signald."""
        return self.sigmgr.run_dir / "transportd.sock"

    @property
    def admin_socket(self) -> Path:
        """Where signald serves the Service-UNI to root, for `sigmgr`."""
        return self.sigmgr.run_dir / "signald.sock"

    @property
    def plugin_socket(self) -> Path:
        """Where the platform plugin's host serves the Platform API."""
        return self.sigmgr.run_dir / "plugin-host.sock"

    @property
    def broker_socket(self) -> Path:
        """Where signald passes the routing helper's questions on to a broker."""
        return self.sigmgr.run_dir / "broker.sock"

    @property
    def key_file(self) -> Path:
        """Where flowstream keeps the host's WireGuard keys."""
        return self.sigmgr.state_dir / "wireguard.json"

    @property
    def audit_log(self) -> Path:
        return self.signald.audit_log or self.sigmgr.state_dir / "audit.log"


SECTIONS: dict[str, type[_Section]] = {
    "change-nslp": NslpSection,
    "signald": SignaldSection,
    "transportd": TransportdSection,
    "flowstream": FlowstreamSection,
    "sigmgr": SigmgrSection,
    "metrics": MetricsSection,
    "svcmgrd": SvcmgrdSection,
    "dns": DnsSection,
    "broker": BrokerSection,
    "svcbrokerd": SvcbrokerdSection,
    "tenant": TenantSection,
    "nic": NicSection,
    "peer": PeerSection,
}
_NAMED = ("tenant", "nic", "peer")


def read(path: Path) -> Settings:
    """Reads and checks a configuration file. Raises StartError."""
    file = IniFile(path)
    sections: dict[str, Any] = {}
    named: dict[str, Any] = {f"{kind}s": {} for kind in _NAMED}
    for title in file.sections:
        kind, name, *_ = (*title.split(maxsplit=1), "", "")
        kind = kind.lower()
        if kind not in SECTIONS:
            raise file.error(title, None, f"unknown section [{title}]{suggestion(kind, SECTIONS)}")
        if (kind in _NAMED) != bool(name):
            raise file.error(title, None, f"write [{kind}{'' if name else ' NAME'}]")
        group, key = (
            (named[f"{kind}s"], name.strip()) if name else (sections, kind.replace("-", "_"))
        )
        if key in group:
            raise file.error(title, None, f"[{title}] stands twice")
        group[key] = file.read(title, SECTIONS[kind])
    return Settings(path=path.absolute(), **named, **sections)


def own_folder() -> Path:
    """Returns the user's folder for configuration files."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))


def location(program: str, path: str | Path | None = None, *, to_write: bool = False) -> Path:
    """Returns the path of a program's configuration file.

    It is `path`, or else what PROGRAM_CONF names, or else the user's own (for svcmgrd), or else the
    one in /etc.
    """
    if named := path or os.environ.get(f"{program.upper()}_CONF"):
        return Path(named)
    own = own_folder() / f"{program}.conf"
    if program == "svcmgrd" and (os.path.exists(own) or (to_write and os.geteuid() != 0)):
        return own
    # The launchers that `make install` writes set this variable.
    return Path(os.environ.get("FLOWSIG_SYSCONFDIR") or "/etc", own.name)


def for_platform(path: str | Path | None = None) -> Settings:
    """Reads sigmgr.conf, which must name the platform."""
    settings = read(location("sigmgr", path))
    if not settings.platform_id:
        raise StartError(
            f"{settings.path}: [change-nslp] needs platform-id, this platform's name; "
            "`sigmgr init platform NAME ADDRESS` sets it"
        )
    return settings


def for_broker(path: str | Path | None = None) -> Settings:
    """Reads svcbrokerd.conf, which must name the provider."""
    settings = read(location("svcbrokerd", path))
    section, shared, usual = settings.svcbrokerd, settings.sigmgr, SigmgrSection()
    if not section.provider:
        raise StartError(
            f"{settings.path}: [svcbrokerd] needs provider, this domain's name; "
            "`sigmgr init broker NAME ADDRESS` sets it"
        )
    if any(url.startswith("https") for url in section.etcd) and not section.etcd_authority:
        raise StartError(f"{settings.path}: [svcbrokerd] needs etcd-authority for https")
    # A broker may share its host with a platform, but not its folders.
    own = {
        key: Path(f"{getattr(usual, key)}-broker")
        for key in ("run_dir", "state_dir")
        if getattr(shared, key) == getattr(usual, key)
    }
    shared = msgspec.structs.replace(shared, log=section.log, **own)
    return msgspec.structs.replace(settings, is_broker=True, sigmgr=shared)


def for_operator(path: str | Path | None = None) -> Settings:
    """Reads svcmgrd.conf. The defaults apply if no file is named and there is none."""
    named = path or os.environ.get("SVCMGRD_CONF")
    file = location("svcmgrd", path)
    return read(file) if named or file.exists() else Settings()

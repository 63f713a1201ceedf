"""What this platform lets a service do: its limits, and what its configuration gives a tenant."""

import contextlib
import ipaddress
from collections.abc import Iterator
from fnmatch import fnmatchcase

from msgspec.structs import replace

from flowsig import pattern
from flowsig.fpr import protection, standby
from flowsig.fpr.actions import MAX_TUNNEL_ID
from flowsig.fpr.share import share_of, tunnel_count
from flowsig.fpr.validate import InvalidFpr, validate_at
from flowsig.fpr.validate.objects import MAX_NAME_LENGTH as MAX_PLATFORM_NAME_LENGTH
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import ActionKind, Direction, Fpr, Fpro, Generation, NamedSet, ServiceKey
from flowsig.nslp.platform_api import SECRET_SIZE, Share
from flowsig.runtime.settings import Settings, TenantSection
from signald.protocol.core.local import MAX_STAMP

MAX_NAME_LENGTH = 128
MAX_PLATFORMS = 64
MAX_STANDBYS = 16
MAX_PMS = 128
MAX_INTERFACES = 64
MAX_ACTIONS = 1024
MAX_SERVICES = 30_000


def misnamed(key: ServiceKey) -> str:
    """Returns what is wrong with the names in a service's key, or ""."""
    names = {"service id": key.service, "tenant": key.tenant, "flow id": key.flow}
    for what, name in names.items():
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            return f"the {what} must have 1 to {MAX_NAME_LENGTH} characters"
    if len(key.head) > MAX_PLATFORM_NAME_LENGTH or key.unknown:
        return "the service's key is not one that this version of Flowsig makes"
    return ""


def oversize(fpr: Fpr) -> str:
    """Returns the limit that an FPR exceeds, or "". Call it before checks that take longer."""
    counts = [
        ("platforms on a route", len(fpr.fpros), MAX_PLATFORMS),
        ("standbys", len(fpr.standbys), MAX_STANDBYS),
    ]
    for fpro in (*fpr.fpros[:MAX_PLATFORMS], *(each.fpro for each in fpr.standbys)):
        counts += (
            ("PMs on a platform", len(fpro.pms), MAX_PMS),
            ("external interfaces on a platform", len(fpro.interfaces), MAX_INTERFACES),
            ("actions on a platform", len(fpro.actions), MAX_ACTIONS),
        )
    for what, count, limit in counts:
        if count > limit:
            return f"{count} {what} are too many; the limit is {limit}"
    return ""


def validation_error(generation: Generation, me: str) -> str:
    """Returns what is wrong with a generation that comes from a peer or from the kernel, or ""."""
    fpr = generation.fpr
    if cause := oversize(fpr) or standby.misfit(generation):
        return cause
    position = generation.position(me)
    if position is None:
        return f"the route has no FPRO for this platform, whose id is {me}"
    is_first = generation.term or fpr.fpros[0].platform.name == generation.key.head
    if not is_first or generation.position(generation.coordinator) != 0:
        return "the route does not start at the service's head"
    if not 0 < generation.stamp < MAX_STAMP:
        return "the generation's stamp is out of range"
    ids = generation.tunnel_ids
    if len(ids) != tunnel_count(fpr) or not all(0 < each <= MAX_TUNNEL_ID for each in ids):
        return "the tunnel ids do not fit the route"
    secrets = generation.secrets
    if len(secrets) not in (0, len(ids)) or any(len(each) != SECRET_SIZE for each in secrets):
        return "the tunnels' secrets do not fit the route"
    if any(each.platform not in {e.name for e in generation.platforms} for each in generation.keys):
        return "the tunnels' keys do not fit the route"
    sides = [side for each in generation.moves for side in (each.sources, each.targets)]
    is_sized = all(0 < len(each) <= MAX_STANDBYS + 1 for each in sides)
    if not is_sized or len(generation.moves) > len(fpr.fpros) * (MAX_PMS + 1):
        return "the moves do not fit the route"
    if cause := protection.unknown_secret(fpr, None):
        return cause
    try:
        own = standby.seen_by(generation, me).fpr
        loaded = [name for each in generation.stages for name in each.platforms]
        for each in standby.variants(own, loaded):
            validate_at(each, position, catalogue.is_plain)
    except InvalidFpr as error:
        return str(error)
    return ""


class Policy:
    """Admission control: counts what each tenant uses here, and holds it to its configuration."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self._pms: dict[str, dict[ServiceKey, int]] = {}
        """For each tenant, the number of PMs of each service that holds something here."""
        self._pm_totals: dict[str, int] = {}
        self._total = 0
        self._set_entries: dict[ServiceKey, int] = {}

    def count(self, key: ServiceKey, pms: int | None, sets: tuple[NamedSet, ...] = ()) -> None:
        """Notes how many PMs a service has here. None means that it holds nothing."""
        self._set_entries.pop(key, None)
        if sets:
            self._set_entries[key] = sum(each.size for each in sets)
        services = self._pms.get(key.tenant, {})
        before = services.get(key)
        if before == pms:
            return
        self._total += (pms is not None) - (before is not None)
        total = self._pm_totals.pop(key.tenant, 0) + (pms or 0) - (before or 0)
        if pms is None:
            del services[key]
        else:
            services[key] = pms
        self._pms.pop(key.tenant, None)
        if services:
            self._pms[key.tenant], self._pm_totals[key.tenant] = services, total

    def copy(self) -> "Policy":
        """Returns one that can go on counting apart from this one."""
        other = Policy(self.settings)
        other._pms = {tenant: dict(services) for tenant, services in self._pms.items()}
        other._pm_totals, other._set_entries = dict(self._pm_totals), dict(self._set_entries)
        other._total = self._total
        return other

    def objection(self, generation: Generation, position: int) -> str:
        """Returns why a new, valid generation may not be prepared here, or ""."""
        key, fpro = generation.key, generation.fpr.fpros[position]
        services = self._pms.get(key.tenant, {})
        if key not in services and self._total >= MAX_SERVICES:
            return f"it has {MAX_SERVICES} services, which is the limit"
        if cause := self._dns_objection(fpro) or self.rejected_cause(generation, position):
            return cause
        if generation.by_admin:
            return ""
        tenant = self.settings.tenants[key.tenant]
        if key not in services and len(services) >= tenant.max_services:
            return f"tenant {key.tenant} has its {tenant.max_services} services here (max-services)"
        pms = self._pm_totals.get(key.tenant, 0) - services.get(key, 0) + len(fpro.pms)
        if pms > tenant.max_pms:
            return f"tenant {key.tenant} would have {pms} PMs here; max-pms is {tenant.max_pms}"
        if entries := sum(each.size for each in generation.fpr.sets):
            others = self._set_entries.items()
            entries += sum(n for other, n in others if other.tenant == key.tenant and other != key)
            if entries > tenant.max_set_entries:
                return (
                    f"tenant {key.tenant} would have {entries} entries in sets here; "
                    f"max-set-entries is {tenant.max_set_entries}"
                )
        return ""

    def rejected_cause(self, generation: Generation, position: int) -> str:
        """Returns why a generation may not be here at all, even if it is committed, or ""."""
        key, head = generation.key, generation.coordinator
        if generation.by_admin:
            heads = self.settings.signald.admin_heads
            is_head = generation.fpr.fpros[position].platform.name == head
            if not is_head and heads and head not in heads:
                return f"{head} may not speak for an administrator here (admin-heads)"
            return ""
        tenant = self.settings.tenants.get(key.tenant)
        if tenant is None:
            return f"its configuration has no section [tenant {key.tenant}]"
        if tenant.heads and head not in tenant.heads:
            return f"{head} may not speak for tenant {key.tenant} here (heads)"
        cause = _tenant_violation(
            tenant, share_of(generation, position, is_plain=catalogue.is_plain)
        )
        return cause and f"tenant {key.tenant} may not use {cause}"

    def confine(self, share: Share) -> Share:
        """Gives a share the prefixes that its packets must keep to.

        A tenant's come from its section in this platform's configuration. A broker names them in
        the FPR.
        """
        if share.by_admin:
            if share.prefixes is None:
                return share
            return replace(share, by_admin=False, may_float=True)
        tenant = self.settings.tenants.get(share.key.tenant)
        return replace(share, prefixes=tenant.prefixes if tenant else ())

    def _dns_objection(self, fpro: Fpro) -> str:
        dns = self.settings.dns
        for action in fpro.actions_of(ActionKind.ATTRACT_DNS):
            if dns is None:
                return f"action {action.name} needs a [dns] section in its configuration"
            if not f".{_plain(action.hostname)}".endswith(f".{_plain(dns.zone)}"):
                return f"{action.hostname} is not in its zone, {dns.zone}"
        return ""


def _plain(hostname: str) -> str:
    return hostname.lower().rstrip(".")


def _appliance_nics(fpro: Fpro) -> Iterator[str]:
    for pm in fpro.pms:
        if catalogue.traits(pm).has_appliance:
            # The platform refuses one that cannot be read, and says why.
            with contextlib.suppress(catalogue.PmError):
                yield from catalogue.configure(pm).appliance


def _tenant_violation(tenant: TenantSection, share: Share) -> str:
    """Returns what a share uses that the tenant's section does not give it, or ""."""
    fpro = share.fpro
    for nic in (*(each.nic for each in fpro.interfaces), *_appliance_nics(fpro)):
        if nic not in tenant.nics:
            return f"the NIC {nic}; it has {' '.join(tenant.nics) or 'none'}"
    for action in fpro.actions_of(ActionKind.ATTRACT_DNS):
        if not any(fnmatchcase(_plain(action.hostname), _plain(each)) for each in tenant.hostnames):
            return f"the name {action.hostname} (hostnames)"
    if fpro.actions_of(ActionKind.TUN_BORDER):
        return "a tunnel to another domain: only an administrator may"
    if share.wire:
        # A wire takes its NIC whole, and wire-nics must give it that.
        return ""
    # Whatever takes traffic here, in either direction, must take the tenant's alone.
    tunnelled = {tunnel.interface for tunnel in share.tunnels}
    taken: list[str | None] = []
    for interface in fpro.interfaces:
        if interface.name in tunnelled:
            continue
        if interface.direction is Direction.EGRESS:
            taken += share.admitted or (None,)
        else:
            filters = fpro.actions_of(ActionKind.FILTER)
            patterns = [each.pattern for each in filters if each.interface == interface.name]
            taken += patterns or [None]
    own = [_box(prefix) for prefix in tenant.prefixes]
    for text in taken:
        if text is None or not pattern.contains(own, pattern.parse_filter(text)):
            asked = "all traffic" if text is None else f"the filter {text!r}"
            has = " ".join(tenant.prefixes) or "none"
            return f"{asked}: an action-filter must keep the source within its prefixes ({has})"
    return ""


def _box(prefix: str) -> pattern.Box:
    network = ipaddress.ip_network(prefix)
    return pattern.Box.everything(network.version)._replace(source=pattern.Span.of(network))

"""Gives a new generation the secrets of its tunnels."""

from functools import partial

from flowsig.fpr.share import tunnel_count
from flowsig.nslp.model import Fpr
from flowsig.nslp.platform_api import SECRET_SIZE
from flowsig.nslp.uni import Remark
from signald.protocol.core.state import Service
from signald.protocol.head.context import HeadContext
from signald.protocol.status import cannot_seal


def secrets_for(head: HeadContext, service: Service, fpr: Fpr) -> tuple[bytes, ...]:
    """Draws a secret for each tunnel, unless a platform is known to be unable to seal.

    Of the others, the votes will tell.
    """
    job, count = service.job, tunnel_count(fpr)
    if count:
        job.cannot_seal = job.cannot_seal or head.status.unable_to_seal(fpr)
    if job.cannot_seal or _stays_open(service):
        return ()
    bits = partial(head.env.random_bits, 8 * SECRET_SIZE)
    return tuple([(bits() or 1).to_bytes(SECRET_SIZE) for _ in range(count)])


def _stays_open(service: Service) -> bool:
    """Whether the service runs on open tunnels, and a seal would cost it packets."""
    current = service.record.current
    return bool(service.job.shortfall and current and current.tunnel_ids and not current.secrets)


def remarks(service: Service, fpr: Fpr) -> tuple[Remark, ...]:
    """Warns the operator of a service whose tunnels are open, or have too little room."""
    job, text = service.job, service.job.shortfall
    if job.cannot_seal and tunnel_count(fpr):
        text = f"its tunnels are open: {cannot_seal(job.cannot_seal)}"
    elif _stays_open(service):
        text = f"its tunnels are open: {text}"
    elif text:
        text = f"large packets do not fit: {text}"
    return (Remark(service.record.coordinator, text),) if text else ()

"""Gives a new generation the secrets and the public keys of its tunnels."""

from collections.abc import Callable
from functools import partial

from flowsig.fpr import protection, seal_size
from flowsig.fpr.share import is_wire, tunnel_count
from flowsig.nslp.model import Fpr, PublicKey
from flowsig.nslp.nni import Inspect, Inspection
from flowsig.nslp.platform_api import SECRET_SIZE
from flowsig.nslp.uni import Remark
from signald.protocol.core.events import Keyed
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
    return (Remark(service.key.head, text),) if text else ()


def needs_survey(head: HeadContext, fpr: Fpr) -> bool:
    """Whether the route asks for protection, or might lose packets by a seal."""
    is_at_risk = seal_size.tunnels_at_risk(fpr) and not head.status.unable_to_seal(fpr)
    return bool(is_at_risk) or _insists(fpr)


def _insists(fpr: Fpr) -> bool:
    """Whether the route asks for protection that it must not run without."""
    has_secret = any(border.secret for _, border in protection.borders(fpr))
    return has_secret or bool(protection.encrypted_ends(fpr))


def survey(head: HeadContext, service: Service, fpr: Fpr, done: Callable[[Keyed], None]) -> None:
    """Asks each platform what it can do, and for its keys and MTUs. `done` is called once."""
    ends, places = protection.encrypted_ends(fpr), seal_size.to_measure(fpr)
    answers, mtus = dict[str, Inspection](), dict[seal_size.Place, int]()
    is_over = False

    def take(name: str, answer: Inspection | str) -> None:
        nonlocal is_over
        if is_over:
            return
        if cause := answer if isinstance(answer, str) else _objection(fpr, answer):
            is_over = True
            done(Keyed(fpr, (), cause, name))
        elif isinstance(answer, Inspection):
            answers[name] = answer
            mtus.update(zip((e for e in places if e.platform == name), answer.mtus, strict=False))
            if len(answers) == len(fpr.fpros):
                keys = tuple(_key(answers[end.platform], end) for end in ends)
                all_seal = all(e.abilities and e.abilities.seals for e in answers.values())
                done(_judged(service, Keyed(fpr, keys), mtus if all_seal else {}))

    wait = 0.9 * (service.job.deadline - head.env.now())
    for platform in fpr.platforms:
        addresses = tuple(each.address for each in ends if each.platform == platform.name)
        outlets = tuple(each.outlet for each in places if each.platform == platform.name)
        question = Inspect(0, service.key, 0, addresses=addresses, outlets=outlets)
        head.status.inspect(platform, question, wait, partial(take, platform.name))


def _judged(service: Service, keyed: Keyed, mtus: dict[seal_size.Place, int]) -> Keyed:
    """Notes an MTU that is too low. It refuses only a wire, and only a tunnel that is new to it."""
    fpr, current = keyed.fpr, service.record.current
    shortfalls = list(seal_size.shortfalls(fpr, mtus))
    if is_wire(fpr) and not service.job.is_own:
        stored = seal_size.tunnels_at_risk(current.fpr) if current and is_wire(current.fpr) else ()
        for each in shortfalls:
            if each.place not in stored:
                return Keyed(
                    fpr, (), f"full-size frames would be lost: {each}", each.place.platform
                )
    return Keyed(fpr, keyed.keys, shortfall=str(shortfalls[0]) if shortfalls else "")


def _key(answer: Inspection, end: protection.End) -> PublicKey:
    """Returns the key of one end. Without one, the platforms refuse the tunnel."""
    found = (each for each in answer.keys if (each.platform, each.address) == end)
    return next(found, PublicKey(*end, "", 0))


def _objection(fpr: Fpr, answer: Inspection) -> str:
    if answer.abilities is not None:
        return answer.cause
    return "upgrade it first: its release cannot encrypt a tunnel, or seal a border" * _insists(fpr)

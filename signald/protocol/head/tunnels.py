"""Gives a new generation the secrets and the public keys of its tunnels."""

from collections.abc import Callable
from functools import partial

from flowsig.fpr import protection
from flowsig.fpr.share import tunnel_count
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
    if job.cannot_seal:
        return ()
    bits = partial(head.env.random_bits, 8 * SECRET_SIZE)
    return tuple([(bits() or 1).to_bytes(SECRET_SIZE) for _ in range(count)])


def remarks(service: Service, fpr: Fpr) -> tuple[Remark, ...]:
    """Warns the operator of a service whose tunnels are open."""
    name = service.job.cannot_seal
    if not (name and tunnel_count(fpr)):
        return ()
    return (Remark(service.key.head, f"its tunnels are open: {cannot_seal(name)}"),)


def needs_survey(fpr: Fpr) -> bool:
    """Whether the route asks for protection that it must not run without."""
    has_secret = any(border.secret for _, border in protection.borders(fpr))
    return has_secret or bool(protection.encrypted_ends(fpr))


def survey(head: HeadContext, service: Service, fpr: Fpr, done: Callable[[Keyed], None]) -> None:
    """Asks each platform what it can do, and for its current keys. `done` is called once."""
    ends, answers = protection.encrypted_ends(fpr), dict[str, Inspection]()
    is_over = False

    def take(name: str, answer: Inspection | str) -> None:
        nonlocal is_over
        if is_over:
            return
        if cause := answer if isinstance(answer, str) else _objection(answer):
            is_over = True
            done(Keyed(fpr, (), cause, name))
        elif isinstance(answer, Inspection):
            answers[name] = answer
            if len(answers) == len(fpr.fpros):
                done(Keyed(fpr, tuple(_key(answers[end.platform], end) for end in ends)))

    wait = 0.9 * (service.job.deadline - head.env.now())
    for platform in fpr.platforms:
        addresses = tuple(each.address for each in ends if each.platform == platform.name)
        question = Inspect(0, service.key, 0, addresses=addresses)
        head.status.inspect(platform, question, wait, partial(take, platform.name))


def _key(answer: Inspection, end: protection.End) -> PublicKey:
    """Returns the key of one end. Without one, the platforms refuse the tunnel."""
    found = (each for each in answer.keys if (each.platform, each.address) == end)
    return next(found, PublicKey(*end, "", 0))


def _objection(answer: Inspection) -> str:
    if answer.abilities is None:
        return "upgrade it first: its release cannot encrypt a tunnel, or seal a border"
    return answer.cause

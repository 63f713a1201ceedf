"""Finds out what a new generation depends on: abilities, keys, MTUs, and which replicas answer."""

import base64
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from flowsig.fpr import protection, seal_size, standby
from flowsig.fpr.share import is_wire
from flowsig.nslp.model import Fpr, Platform, PublicKey, Stage
from flowsig.nslp.nni import Inspect, Inspection
from flowsig.nslp.uni import Remark
from signald.protocol.core.events import Keyed
from signald.protocol.core.state import Service
from signald.protocol.head import absence
from signald.protocol.head.context import HeadContext

REPLICA_WAIT = 2.0
"""Seconds after which a silent platform is out of reach, on a route that may do without it."""


def is_needed(head: HeadContext, fpr: Fpr) -> bool:
    """Whether the route has replicas, asks for protection, or might lose packets by a seal."""
    is_at_risk = seal_size.tunnels_at_risk(fpr) and not head.status.unable_to_seal(fpr)
    can = (head.status.abilities_of(each.name) for each in fpr.platforms if fpr.sets)
    may_lack_sets = not all(each and each.has_sets for each in can)
    return bool(is_at_risk or fpr.standbys) or may_lack_sets or _insists(fpr)


def _insists(fpr: Fpr) -> bool:
    """Whether the route asks for protection that it must not run without."""
    has_secret = any(border.secret for _, border in protection.borders(fpr))
    return has_secret or bool(protection.encrypted_ends(fpr))


def start(head: HeadContext, service: Service, fpr: Fpr, done: Callable[[Keyed], None]) -> None:
    """Asks all platforms and replicas at once. `done` is called once."""
    _Survey(head, service, fpr, done).start()


def remarks(result: Keyed) -> tuple[Remark, ...]:
    """Tells the operator of each replica that does not get the generation."""
    fpr, loaded = result.fpr, {name for each in result.stages for name in each.platforms}
    names = [each.name for each in fpr.all_platforms]
    if not result.stages:
        text = "it is loaded only after a failure, since not every platform can run replicas"
        return tuple(Remark(name, text) for name in names[len(fpr.fpros) :])
    text = "it is left out for now, and gets the service when it can be reached"
    return tuple(Remark(name, text) for name in names if name not in loaded)


def stale_replicas(service: Service) -> list[Platform]:
    """Lists the replicas that were left out, and have yet to drop their earlier generation.

    Such a one answers probes as if it had the flows, so it would draw traffic if it joined now.
    """
    current = service.record.current
    if current is None or not current.stages:
        return []
    written = _names(current.fpr.all_platforms)
    absent = written - _names(current.platforms)
    return [each for each in service.record.pending if each.name in absent]


def leave_out(service: Service, name: str) -> bool:
    """Drops a returning replica that objects, so that it keeps no other from coming back.

    Returns whether the refresh still brings one.
    """
    job, current = service.job, service.record.current
    if not (job.is_refresh and current and current.stages) or current.position(name) is not None:
        return False
    wanted = {each for stage in job.stages for each in stage.platforms} - {name}
    everyone = _names(current.fpr.all_platforms)
    stages = standby.stages_of(current.fpr, everyone - wanted)
    is_whole = all(each.platforms for each in stages)
    if stages == job.stages or not is_whole or wanted <= _names(current.platforms):
        return False
    job.stages, job.keys = stages, tuple(e for e in job.keys or () if e.platform != name)
    return True


class _Survey:
    def __init__(
        self, head: HeadContext, service: Service, fpr: Fpr, done: Callable[[Keyed], None]
    ) -> None:
        self._head, self._service, self._fpr, self._done = head, service, fpr, done
        self._ends, self._places = protection.encrypted_ends(fpr), seal_size.to_measure(fpr)
        self._platforms = fpr.all_platforms
        self._answers: dict[str, Inspection] = {}
        self._failures: dict[str, str] = {}
        self._views: dict[str, tuple[str, ...] | None] = {}
        """The replicas that carry traffic, as each platform that was asked sees it."""
        self._wait = 0.9 * (service.job.deadline - head.env.now())
        if fpr.standbys or (service.job.moves and service.job.is_refresh):
            self._wait = min(self._wait / 3, REPLICA_WAIT)
        self._is_over = False

    def start(self) -> None:
        head, key = self._head, self._service.key
        for platform in self._platforms:
            name, take = platform.name, partial(self._take, platform.name)
            addresses = tuple(each.address for each in self._ends if each.platform == name)
            # Asking for a key makes one, which a dry run must not.
            addresses = () if self._service.job.is_dry_run else addresses
            outlets = tuple(each.outlet for each in self._places if each.platform == name)
            if self._fpr.standbys and head.peers.is_down(platform):
                head.env.call_later(0, partial(take, head.peers.error(name)))
            else:
                question = Inspect(0, key, 0, addresses=addresses, outlets=outlets)
                head.status.inspect(platform, question, self._wait, take)

    def _take(self, name: str, answer: Inspection | str) -> None:
        if isinstance(answer, str):
            self._failures[name] = answer
        elif answer.abilities is not None and answer.cause:
            self._failures[name] = answer.cause
        else:
            self._answers[name] = answer
        if self._is_over:
            return
        if refusal := self._refusal(self._irreplaceable()):
            self._end(refusal)
        elif len(self._answers) + len(self._failures) == len(self._platforms):
            self._ask_for_paths()

    def _irreplaceable(self) -> set[str]:
        """Names the platforms that cannot be left out, whichever carry traffic."""
        fpr, current = self._fpr, self._service.record.current
        names = {each.name for each in fpr.platforms}
        if self._service.record.term or (current and current.stages):
            names -= {each.replaces for each in fpr.standbys}
        return names | {self._head.me.name}

    def _ask_for_paths(self) -> None:
        """Asks all who can tell whether a silent replica carries traffic.

        The head's own view will not do: it is out of date when the head's data links are dead.
        """
        current = self._service.record.current
        if not (current and current.stages and set(self._failures) & _names(current.platforms)):
            self._end(self._result())
            return
        asked = [each for each in current.platforms if each.name in self._answers]
        self._views = {each.name: None for each in asked}
        question = Inspect(0, current.key, current.stamp)
        for each in asked:
            self._head.status.inspect(each, question, self._wait, partial(self._see, each.name))

    def _see(self, name: str, answer: Inspection | str) -> None:
        self._views[name] = () if isinstance(answer, str) or answer.is_broken else answer.carrying
        if None in self._views.values():
            return
        carrying = {name for view in self._views.values() for name in view or ()}
        if refusal := self._refusal(carrying or _names(self._platforms)):
            verb = "carries" if carrying else "may carry"
            cause = f"it {verb} traffic, and so cannot be left out: {refusal.cause}"
            self._end(replace(refusal, cause=cause))
        else:
            self._end(self._result())

    def _end(self, result: Keyed) -> None:
        self._is_over = True
        self._done(result)

    def _refusal(self, needed: set[str]) -> Keyed | None:
        """Blames one of these platforms if it has failed, or is too old for the route."""
        for name in (each.name for each in self._platforms if each.name in needed):
            answer, cause = self._answers.get(name), self._failures.get(name, "")
            if answer and answer.abilities is None and _insists(self._fpr):
                cause = "upgrade it first: its release cannot encrypt a tunnel, or seal a border"
            if cause:
                return Keyed(self._fpr, (), cause, name)
        return None

    def _stages(self) -> tuple[Stage, ...]:
        absent = {*self._failures, *_names(stale_replicas(self._service))}
        stages = standby.stages_of(self._fpr, absent)
        is_whole = all(each.platforms for each in stages)
        return stages if is_whole else standby.stages_of(self._fpr, self._failures)

    def _result(self) -> Keyed:
        fpr, answers = self._fpr, self._answers
        for name, answer in answers.items() if fpr.sets else ():
            if not (answer.abilities and answer.abilities.has_sets):
                return Keyed(fpr, (), "upgrade it first: it has no sets", name)
        unable = [n for n, e in answers.items() if not (e.abilities and e.abilities.replicates)]
        if unable and standby.needs_loading(fpr):
            cause = "upgrade it first: it cannot run active replicas, or replicas of an end"
            return Keyed(fpr, (), cause, unable[0])
        stages = self._stages() if fpr.standbys and not unable else ()
        bare = (
            e.name for at, e in enumerate(fpr.platforms) if not (stages and stages[at].platforms)
        )
        if refusal := self._refusal(set(bare)):
            return refusal
        if name := absence.rival(self._service, fpr, self._failures):
            cause = (
                f"it could take over with the old rules: {self._failures[name]}; "
                f"if it is dead, run `sigmgr forget {name}` on {self._head.me.name}"
            )
            return Keyed(fpr, (), cause, name)
        names = [n for each in stages for n in each.platforms] or [e.name for e in fpr.platforms]
        ends = [each for each in self._ends if each.platform in names]
        keys = tuple(_key(answers[each.platform], each) for each in ends)
        if self._service.job.is_dry_run:
            keys = tuple(_made_up_key(self._head, each) for each in ends)
        mtus: dict[seal_size.Place, int] = {}
        if all((can := answers[name].abilities) and can.seals for name in names):
            for name in names:
                places = (each for each in self._places if each.platform == name)
                mtus.update(zip(places, answers[name].mtus, strict=False))
        fixed = (n for n, e in answers.items() if not (e.abilities and e.abilities.moves_flows))
        keyed = Keyed(fpr, keys, stages=stages, without_moves=tuple(fixed))
        return _judged(self._service, keyed, mtus)


def _names(platforms: Iterable[Platform]) -> set[str]:
    return {each.name for each in platforms}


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
    return replace(keyed, shortfall=str(shortfalls[0]) if shortfalls else "")


def _key(answer: Inspection, end: protection.End) -> PublicKey:
    """Returns the key of one end. Without one, the platforms refuse the tunnel."""
    found = (each for each in answer.keys if (each.platform, each.address) == end)
    return next(found, PublicKey(*end, "", 0))


def _made_up_key(head: HeadContext, end: protection.End) -> PublicKey:
    key = base64.b64encode(head.env.random_bits(255).to_bytes(32, "little")).decode()
    return PublicKey(*end, key, 1)

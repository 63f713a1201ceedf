"""Asks every platform of a route for the packets that an observer has not seen yet."""

from functools import partial

from flowsig.nslp.nni import Inspect, Inspection
from flowsig.nslp.uni import Remark
from signald.protocol.core.state import Refusal
from signald.protocol.status import MAX_SHOW
from signald.uni.call import Call

MAX_PATTERN_LENGTH = 4096


def observe(call: Call) -> None:
    """Away from the head it shows only this platform. It fails only if no platform can answer."""
    node, request, generations = call.node, call.request, call.running()
    if len(generations) > 1:
        raise Refusal(
            f"more than one service is called {request.service}; name its tenant and flow"
        )
    if not request.observer or len(request.pattern) > MAX_PATTERN_LENGTH:
        raise Refusal(
            f"it needs an observer, and at most {MAX_PATTERN_LENGTH} characters of pattern"
        )
    [generation] = generations
    is_head = node.table.coordinator(generation.key) == node.me.name
    asked = generation.platforms if is_head else (node.me,)
    texts: list[str] = []
    missing: list[Remark] = []

    def take(name: str, result: Inspection | str) -> None:
        found = Inspection(0, result) if isinstance(result, str) else result
        # An earlier release takes the question for one about counters.
        if cause := found.cause or "it cannot observe; upgrade it" * bool(found.counters):
            missing.append(Remark(name, cause))
        else:
            texts.append(found.text)
        if len(missing) == len(asked):
            call.refuse(missing[0].text, missing[0].platform)
        elif len(texts) + len(missing) == len(asked):
            call.done(generation=generation.number, text="".join(texts), remarks=tuple(missing))

    question = Inspect(
        0, generation.key, generation.stamp, observer=request.observer, pattern=request.pattern
    )
    for platform in asked:
        wait = min(call.wait, MAX_SHOW)
        node.status.inspect(platform, question, wait, partial(take, platform.name))

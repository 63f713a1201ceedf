"""The request that lists, makes and renews this platform's WireGuard keys."""

from flowsig.nslp import platform_api as api
from flowsig.nslp.uni import CANNOT_ENCRYPT
from signald.protocol.core.state import Refusal
from signald.uni.call import Call


def keys(call: Call) -> None:
    request, reconciler = call.request, call.node.reconciler
    if reconciler.platform_error or not reconciler.can.encrypts:
        raise Refusal(reconciler.platform_error or CANNOT_ENCRYPT)

    def answered(reply: api.Reply) -> None:
        if reply.ok:
            call.done(keys=reply.keys)
        else:
            call.refuse(reply.refusal)

    addresses = (request.border,) if request.border else ()
    call.node.env.ask_platform(api.Keys(addresses, bool(addresses), request.renews), answered)

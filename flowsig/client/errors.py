"""The exceptions that a failed request raises."""

from typing import TypeVar

from flowsig.nslp import broker_api, uni

AnyReply = TypeVar("AnyReply", uni.Reply, broker_api.Reply)


class RequestError(Exception):
    """A request failed. `platform` is the one that refused or was out of reach, if known."""

    def __init__(self, cause: str, platform: str = "") -> None:
        super().__init__(f"at {platform}: {cause}" if platform else cause)
        self.cause, self.platform = cause, platform


class Refused(RequestError):
    """The request was refused, and nothing has changed."""


class OutcomeUnknown(RequestError):
    """No answer came, so the request may have taken effect.

    A set-up or deletion can be repeated.
    """


def checked(reply: AnyReply) -> AnyReply:
    """Returns a reply that succeeded. Raises Refused or OutcomeUnknown for any other."""
    if reply.ok:
        return reply
    kind = OutcomeUnknown if reply.outcome is uni.Outcome.UNKNOWN else Refused
    raise kind(reply.cause, reply.platform if isinstance(reply, uni.Reply) else "")

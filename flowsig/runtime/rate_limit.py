"""Limits how often something happens."""

import time


class TokenBucket:
    """Limits a rate, and allows a burst of one second's worth."""

    def __init__(self) -> None:
        self._paid_until = 0.0

    def take(self, rate: int) -> bool:
        """Takes a token if there is one, at `rate` tokens a second. Returns whether there was."""
        now = time.monotonic()
        paid_until = max(self._paid_until, now - 1) + 1 / max(rate, 1)
        if paid_until > now:
            return False
        self._paid_until = paid_until
        return True

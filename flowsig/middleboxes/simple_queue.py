"""Says how many packets the shaper behind it may hold. With no shaper a queue is always empty."""

import re

from flowsig.nslp.model import Pm
from flowsig.pm.module import Module, PmError
from flowsig.text import quoted

DEFAULT_CAPACITY = 1000


class SimpleQueue(Module):
    """Passes every packet, and gives its capacity to the shaper behind it."""

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        text = pm.config.strip()
        found = re.fullmatch(r"(?:CAPACITY\s+)?([1-9][0-9]{0,8})|", text)
        if found is None:
            raise PmError(f"the capacity is a number of packets, not {quoted(text)}")
        self.capacity = int(found[1] or DEFAULT_CAPACITY)

    def describe(self) -> list[str]:
        return [f"pass all; ahead of a shaper, hold up to {self.capacity} packets"]

"""The engines agree on generated configurations, and the verifier takes all that `check` does.

FLOWSIG_CLICK_ROUNDS sets how many are tried.
"""

import os
import random

from clickc import running
from flowsig.pm.module import PmError
from flowsig.pm.standalone.context import check_size
from tests.click import generated
from tests.pm.engines import both_of

ROUNDS = int(os.environ.get("FLOWSIG_CLICK_ROUNDS", "25"))


def test_kernel_and_interpreter_agree():
    left = checked = 0
    for seed in range(ROUNDS):
        draw = random.Random(seed)
        text = generated.configuration(draw, draw.choice([2, 4, 8]))
        try:
            module = running.module_of(text)
        except PmError as error:
            assert "headers in more than" in str(error), text
            continue
        check_size(module)
        checked += 1
        try:
            with both_of(module) as box:
                for _ in range(30):
                    left += len(box.push(generated.frame(draw), 0))
                    left += len(box.advance(box.clock + draw.choice([0, 10**6, 10**8])))
                assert box.stranded == 0
                assert sum(box.counters.values()) >= 29 or box.next_due
                for name, handler in module.handlers().items():
                    if handler.read:
                        box.read(name)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{text}")
            raise
    assert checked > ROUNDS * 0.9
    assert left > ROUNDS * 10

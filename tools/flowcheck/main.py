"""The flowcheck command."""

import gc
import sys
from collections.abc import Sequence

from flowcheck.options import parse
from flowcheck.options import parser as parser
from flowsig.runtime import cli

BAD_INPUT = 2


@cli.entry
def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    # Nearly all that is made lives to the end, so looking for cycles often is wasted time.
    gc.set_threshold(2_000_000, 50, 100)
    from flowcheck.run import run
    from flowsig.check.model.network import BuildError
    from flowsig.lang import CommandError
    from flowsig.runtime.terminal import complain

    try:
        return run(options)
    except (CommandError, BuildError) as error:
        complain(str(error))
        return BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())

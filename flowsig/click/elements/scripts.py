"""Elements that drive Click's own process. They are taken where no packet would notice them."""

import re

from flowsig.click.element import Element
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError
from flowsig.text import quoted

_HARMLESS = re.compile(
    r"wait(_\w+)?|pause|printn?q?|save|append|(read|set|init|export)q?|label|goto|loop|stop|exit|end"
)


class Script(Element):
    """Has no effect. It may only wait, print, count and stop, and writes no file."""

    aliases = "DriverManager"
    ports = "0/0"
    keywords = "TYPE"
    takes_rest = True
    remark = "is not run"

    def configure(self, args: a.Arguments) -> None:
        args.get("TYPE", a.choice("ACTIVE", "PASSIVE", "DRIVER"), "")
        for instruction in args.rest:
            if not _HARMLESS.fullmatch(instruction.split()[0]):
                raise PmError(
                    f"{quoted(instruction)} may change what packets do, and no script is run; "
                    "use pm-write"
                )


class ControlSocket(Element):
    """Has no effect: `pm-read` and `pm-write` reach the handlers."""

    aliases = "ChatterSocket"
    ports = "0/0"
    takes_rest = True
    remark = "opens no socket"


class KernelFilter(Element):
    """Has no effect: the host does not see what a service takes."""

    ports = "0/0"
    takes_rest = True

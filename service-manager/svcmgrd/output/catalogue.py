"""What the catalogue knows of PMs and interfaces, for the commands and for both kinds of output."""

from flowsig.check.validate_input import misread
from flowsig.lang.datamodel import Catalogue
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Interface, Pm


def fault(pm: Pm) -> str | None:
    """Returns why a PM cannot run, or None."""
    try:
        catalogue.check(pm)
    except catalogue.PmError as error:
        return str(error)
    return None


CATALOGUE = Catalogue(catalogue.TYPES, fault, misread, catalogue.needs_address)


def rules(pm: Pm) -> list[str]:
    """Returns the rules in force in a PM, or one line that says why it cannot run."""
    cause = fault(pm)
    if cause is None:
        return catalogue.describe(pm)
    return [f"{'cannot run' if pm.required else 'bypassed'}: {cause}"]


def arguments(interface: Interface) -> list[tuple[str, bool]]:
    """Returns each argument of an interface's configuration, and whether it has an effect."""
    given = filter(None, (each.strip() for each in interface.config.split(",")))
    return [(each, each.upper() == "WIRE" and bool(interface.address)) for each in given]

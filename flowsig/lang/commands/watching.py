"""Commands that show what running services do."""

from flowsig import pattern
from flowsig.lang.arguments import ARGUMENTS
from flowsig.lang.commands import checks
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.steps import DrawFpr, DrawService, Events, Observe, Top, Why
from flowsig.lang.syntax import words
from flowsig.lang.table import Group

ARGUMENTS["SVG-FILE"] = ARGUMENTS["PCAP-FILE"]

watching = Group("Watching")
_SVG = "As text, or with SVG-FILE as SVG; - is standard output."


@watching(
    "why SERVICE-ID PACKET",
    "Say why a packet does not get through a running service",
    "It names the platform, the PM and the rule, and sends no packet. PACKET is as for fpr-trace, "
    "or the number of a TCP port.",
)
def why(model: DataModel, service: str, text: str) -> Why:
    given = list(words(text))
    interface = ""
    if given[0].text.lower() == "from":
        if len(given) < 3:
            raise CommandError("an external interface and a packet must follow 'from'")
        interface, given = given[1].checked(), given[2:]
    text = given[0].text if len(given) == 1 else text[given[0].start :]
    packet = checks.checked_term(model, "PACKET", pattern.with_port(text))
    return Why(service, model.chosen, model.selected, packet, interface)


@watching(
    "observe SERVICE-ID [PATTERN]",
    "Show a service's packets live, each with its verdict, platform, PM and rule",
    "PATTERN covers the replies too. Ctrl-C ends it.",
)
def observe(model: DataModel, service: str, text: str = "") -> Observe:
    given = list(words(text))
    text = given[0].text if len(given) == 1 else text
    try:
        pattern.parse(text or "all")
    except pattern.PatternError as error:
        raise CommandError(str(error)) from None
    return Observe(service, model.chosen, model.selected, text)


@watching(
    "top [SERVICE-ID]",
    "Show each PM's packets and drops a second, live",
    "Ctrl-C ends it. In a pipe, or with --json, it prints one second's rates and ends.",
)
def top(model: DataModel, service: str = "") -> Top:
    return Top(service, model.chosen)


@watching(
    "events [SERVICE-ID]",
    "List recent set-ups, updates, deletions, refusals and failures",
    "It covers all heads. They keep their events across a restart.",
)
def events(model: DataModel, service: str = "") -> Events:
    return Events(service, model.chosen, follows=False)


@watching("events-follow [SERVICE-ID]", "List them, and then each new one until Ctrl-C")
def follow_events(model: DataModel, service: str = "") -> Events:
    return Events(service, model.chosen, follows=True)


@watching("service-graph SERVICE-ID [SVG-FILE]", "Draw a running service", _SVG)
def draw_service(model: DataModel, service: str, output: str = "") -> DrawService:
    return DrawService(service, model.chosen, model.selected, output)


@watching("fpr-graph FPR [SVG-FILE]", "Draw a route; sends nothing", _SVG)
def draw_fpr(model: DataModel, name: str, output: str = "") -> DrawFpr:
    return DrawFpr(model.valid_fpr(name), output)

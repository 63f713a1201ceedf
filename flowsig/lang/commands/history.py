"""Commands for a running service's past."""

from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.steps import Send
from flowsig.lang.table import Group
from flowsig.nslp import uni

history = Group("History")


@history(
    "history SERVICE-ID",
    "List who changed a service, when, and what",
    "The head keeps the last 20 entries, also of a deleted service. So does each replica of it.",
)
def list_revisions(model: DataModel, service: str) -> Send:
    tenant, flow = model.selected
    return Send(uni.HistoryRequest(service=service, tenant=tenant, flow=flow), model.chosen)


@history(
    "rollback SERVICE-ID [GENERATION]",
    "Go back to an earlier generation, by default the one before",
    "It is an update like any other: no packet is lost, and it gets the next number. It also "
    "brings a deleted service back.",
)
def roll_back(model: DataModel, service: str, generation: int | None = None) -> Send:
    if generation == 0:
        raise CommandError("generations begin at 1; `delete` removes a service")
    tenant, flow = model.selected
    return Send(
        uni.RollbackRequest(service=service, tenant=tenant, flow=flow, generation=generation or 0),
        model.chosen,
    )

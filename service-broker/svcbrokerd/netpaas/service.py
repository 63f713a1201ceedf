"""Where the daemon hands in questions. Long work stays off its loop, which hears the platforms."""

import asyncio

from flowsig.nslp.netpaas import Answer, Discover, Question, Rank
from svcbrokerd.domain import Infeasible, View
from svcbrokerd.netpaas.allocation import allocate
from svcbrokerd.netpaas.lookup import discover, rank
from svcbrokerd.netpaas.network_map import NetworkMap

SEARCH_SECONDS = 20.0


class NetPaasService:
    """Answers CDNs' questions, and keeps the long ones off the broker's event loop."""

    def __init__(self) -> None:
        self._atlases: dict[bool, NetworkMap] = {}
        self._worker = asyncio.Lock()
        self._waiting: set[str] = set()

    async def answer(self, view: View, question: Question, tenant: str | None) -> Answer:
        """Answers a question, or raises Infeasible. The tenant is None for an administrator."""
        for_tenant = tenant is not None
        network_map = self._atlases.get(for_tenant)
        if network_map is None or network_map.view != view:
            network_map = self._atlases[for_tenant] = NetworkMap(view, for_tenant=for_tenant)
        if isinstance(question, Rank):
            return rank(network_map, question)
        if tenant in self._waiting:
            raise Infeasible("busy", f"tenant {tenant} has a discovery or an allocation under way")
        if tenant is not None:
            self._waiting.add(tenant)
        try:
            async with self._worker:
                if isinstance(question, Discover):
                    return await asyncio.to_thread(discover, network_map, question)
                return await asyncio.to_thread(allocate, network_map, question, SEARCH_SECONDS)
        finally:
            self._waiting.discard(tenant)

"""What a provider asks for a sub-chain, and whether it takes it at all."""

import logging
from collections.abc import Sequence

import msgspec

from flowsig.runtime.plugins import Plugin, PluginError
from flowsig.runtime.settings import Settings
from svcbrokerd import planning
from svcbrokerd.domain import Infeasible, Segment, Solution, View
from svcbrokerd.providers.messages import Figure

VERSION = 1

log = logging.getLogger(__name__)


class _Verdict(msgspec.Struct):
    prices: list[Figure | None]


def demands(segment: Segment) -> list[float]:
    return [planning.cycles_of(pm, segment.bandwidth, segment.packet_size) for pm in segment.chain]


class Policy:
    def __init__(self, own: Settings) -> None:
        self._section = section = own.svcbrokerd
        path, timeout = section.plugin_policy, own.signald.plugin_timeout
        self._plugin = None if path is None else Plugin(path, timeout, own.path)

    def _cost(self, segment: Segment, solution: Solution) -> float:
        """Returns the cost by DistNSE's equation 3. Each platform sends on one link."""
        carried = segment.bandwidth * len(solution.part.route)
        prices = self._section
        return prices.cycle_price * sum(demands(segment)) / 1e9 + prices.bandwidth_price * carried

    async def prices(
        self, asker: str, view: View, solved: Sequence[tuple[Segment, Solution]]
    ) -> list[float | None]:
        """Returns a price for each sub-chain, or None for one that the policy declines."""
        costs: list[float | None] = [self._cost(*each) for each in solved]
        if self._plugin is None or not solved:
            return costs
        subchains = [
            {
                "pms": [
                    {"type": pm.type, "cycles": cycles}
                    for pm, cycles in zip(segment.chain, demands(segment), strict=True)
                ],
                "from": segment.entry.provider,
                "to": segment.exit.provider,
                "bandwidth": segment.bandwidth,
                "platforms": [each.platform for each in solution.part.route],
                "delay": solution.part.delay,
                "cost": cost,
            }
            for (segment, solution), cost in zip(solved, costs, strict=True)
        ]
        request = {"version": VERSION, "asker": asker, "utilisation": planning.utilisation(view)}
        try:
            reply = await self._plugin.call(msgspec.json.encode(request | {"subchains": subchains}))
            prices = msgspec.json.decode(reply, type=_Verdict).prices
            if len(prices) != len(solved):
                raise PluginError(f"{len(prices)} prices came for {len(solved)} sub-chains")
        except (PluginError, msgspec.DecodeError) as error:
            log.error("the policy has failed: %s", error)
            raise Infeasible("policy", f"the policy has failed: {error}") from None
        return prices

    def close(self) -> None:
        if self._plugin is not None:
            self._plugin.close()

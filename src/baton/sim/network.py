"""Links that delay, lose, repeat and reorder."""

from collections import defaultdict
from collections.abc import Callable
from random import Random

from baton.sim.clock import Clock
from baton.sim.scenario import Scenario


class Network:
    def __init__(self, clock: Clock, random: Random, scenario: Scenario) -> None:
        # By worker id, until when it is cut off.
        self.router_cut_until: defaultdict[str, float] = defaultdict(float)
        self.peers_cut_until: defaultdict[str, float] = defaultdict(float)
        self._clock = clock
        self._random = random
        self._scenario = scenario
        self._last_arrival: defaultdict[tuple[str, bool], float] = defaultdict(float)

    def delay_s(self) -> float:
        return self._scenario.latency_s * self._random.uniform(0.2, 3)

    def on_router_link(self, worker: str, to_router: bool, deliver: Callable[[], object]) -> None:
        """A stream: a cut holds messages back, but none is lost or overtaken."""
        earliest = max(self._clock.now, self.router_cut_until[worker]) + self.delay_s()
        arrival = self._last_arrival[worker, to_router] = max(earliest, self._last_arrival[worker, to_router])
        self._clock.at(arrival, deliver)

    def between_workers(self, source: str, target: str, deliver: Callable[[], object]) -> None:
        scenario, random = self._scenario, self._random
        if self.cut_until(source, target) > self._clock.now or random.random() < scenario.loss:
            return
        self._clock.after(self.delay_s(), deliver)
        if random.random() < scenario.repeats:
            self._clock.after(random.choice([self.delay_s(), 0.5]), deliver)

    def cut_until(self, source: str, target: str) -> float:
        return max(self.peers_cut_until[source], self.peers_cut_until[target])

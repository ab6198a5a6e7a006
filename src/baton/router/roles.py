"""Moves workers between prefill and decode as the demand shifts.

No router leads. Each chooses the same workers for the same move, so two that act at once give one order twice, and any
change of role makes all of them wait for fresh figures.
"""

import math
from collections.abc import Mapping

from baton.router.demand import REMEMBERED_TICKS, Demand, Need, StaffedRole
from baton.router.records import Member

# No worker moves while both roles need less than this part of what they have.
_CALM = 0.75
# A move must gain this much over the root of the prompts that the fleet could compute in the window that shows it. So a
# large gain is taken at once, and a small one when it has been told from chance.
_NOISE, _WINDOW_TICKS = 4.0, (3, 6, 12, REMEMBERED_TICKS)
# After a move one way, none goes the other way for this long.
HOLD_TICKS = 20
# A move that is undone this soon was made on noise. That doubles the caution, by which this time, the hold and the gain
# are multiplied. It halves in about ten minutes.
_REGRET_TICKS, _MOST_CAUTION, _CAUTION_KEPT_A_TICK = 60, 8.0, 0.999
# Workers take this long to restart, or to find a new router.
_JOINING_TICKS = 30
# With no prefill worker the decode workers do its job, which is fine up to about this much.
_LOCAL_PREFILL = 0.5


class Rebalancer:
    def __init__(self, members: Mapping[str, Member], demand: Demand) -> None:
        self._members, self._demand = members, demand
        # Whether each worker prefills, as last seen, and for how many ticks that has stood.
        self._prefills: dict[str, bool] = {}
        self._steady_ticks = self._ticks = 0
        # The last change of role by anyone, and the ticks since.
        self._last_move: StaffedRole | None = None
        self._ticks_since_move = 0
        self._caution = 1.0

    def tick(self) -> dict[str, StaffedRole]:
        """The workers to move, each with its new role."""
        staff = [one for _, one in sorted(self._members.items()) if not one.draining]
        self._note_changes(staff)
        if moves := self._choose(staff):
            # They may have left by the next tick.
            self._note_move(next(iter(moves.values())))
        return moves

    def _choose(self, staff: list[Member]) -> dict[str, StaffedRole]:
        prefillers = [one for one in staff if one.role == "prefill"]
        decoders = [one for one in staff if one.role != "prefill"]
        if not decoders:
            # Prefill workers stand in meanwhile.
            largest = max(prefillers, key=lambda one: one.hello.max_length, default=None)
            return {largest.id: "decode"} if largest and self._steady_ticks > _JOINING_TICKS else {}
        is_newcomer = self._ticks < _JOINING_TICKS and any(one.others.routers for one in staff)
        if is_newcomer or any(one.status.effort is None for one in staff):
            return {}
        more = self._best_split(len(prefillers), len(staff)) - len(prefillers)
        if more > 0 and self._may_move_to("prefill"):
            # From the border in order of name, so that moving back restores the workers' caches and first roles.
            movable = [one for one in reversed(decoders) if one.responsive][:-1]
            return {one.id: "prefill" for one in movable[:more]}
        if more < 0 and self._may_move_to("decode"):
            # A smaller decode worker would lower the longest request that the server takes.
            least_length = min(one.hello.max_length for one in decoders)
            movable = [one for one in prefillers if one.responsive and one.hello.max_length >= least_length]
            return {one.id: "decode" for one in movable[:-more]}
        return {}

    def _may_move_to(self, role: StaffedRole) -> bool:
        return self._last_move in (None, role) or self._ticks_since_move >= HOLD_TICKS * self._caution

    def _note_changes(self, staff: list[Member]) -> None:
        before, self._prefills = self._prefills, {one.id: one.role == "prefill" for one in staff}
        self._steady_ticks = self._steady_ticks + 1 if self._prefills == before else 1
        self._ticks, self._ticks_since_move = self._ticks + 1, self._ticks_since_move + 1
        self._caution = max(1, self._caution * _CAUTION_KEPT_A_TICK)
        if gained := sum(prefills - before.get(worker, prefills) for worker, prefills in self._prefills.items()):
            self._note_move("prefill" if gained > 0 else "decode")

    def _note_move(self, role: StaffedRole) -> None:
        if self._last_move not in (None, role) and self._ticks_since_move < _REGRET_TICKS * self._caution:
            self._caution = min(_MOST_CAUTION, 2 * self._caution)
        self._last_move, self._ticks_since_move = role, 0

    def _best_split(self, prefillers: int, workers: int) -> int:
        """How many of them should prefill. Figures from before the last change say nothing of this split."""
        lasting = self._demand.need(REMEMBERED_TICKS)
        # Prompts that take under a tick come in bunches too.
        prompt_s = max(1, lasting.prompt_s)
        for ticks in (ticks for ticks in _WINDOW_TICKS if ticks <= self._steady_ticks):
            need = self._demand.need(ticks)
            strains = [_strain(need, count, workers - count) for count in range(workers)]
            noise = _NOISE / math.sqrt(ticks * workers / prompt_s)
            # The least move that brings calm, or is about as good as the best.
            enough = max(_CALM, min(strains) * (1 + noise / 4))
            good = (count for count, strain in enumerate(strains) if strain <= enough)
            nearest = min(good, key=lambda count: abs(count - prefillers))
            # The traffic has just been seen to shift that way.
            goes_on = self._ticks_since_move < HOLD_TICKS and (nearest > prefillers) == (self._last_move == "prefill")
            least_gain = noise / 4 if self._last_move and goes_on else noise * self._caution
            if strains[prefillers] > max(_CALM, min(strains) * (1 + least_gain)):
                # A role that is kept waiting by the other seems to need less than it does, so it keeps at least half.
                return min(max(nearest, prefillers // 2), workers - (workers - prefillers) // 2)
        if self._steady_ticks < REMEMBERED_TICKS:
            return prefillers
        return prefillers + _spare_move(lasting, prefillers, workers - prefillers)


def _spare_move(need: Need, prefillers: int, decoders: int) -> int:
    """Among few workers, one more may gain too little to tell from chance. It still moves if it will not be missed."""
    if need.prefill > prefillers > 0 and need.decode < _CALM * (decoders - 1):
        return 1
    return -1 if need.decode > decoders and need.prefill < _CALM * (prefillers - 1) else 0


def _strain(need: Need, prefillers: int, decoders: int) -> float:
    """What the worse-off role needs, over what it has."""
    if prefillers:
        return max(need.prefill / prefillers, need.decode / decoders)
    return max(need.prefill / _LOCAL_PREFILL, (need.prefill + need.decode) / decoders)

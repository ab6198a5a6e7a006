"""Adds and removes workers as the demand changes, for an engine that can start them."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from baton.protocol.control import Duty, Role
from baton.router.actions import RouterAction
from baton.router.demand import StaffedRole
from baton.router.records import Member
from baton.router.router import Router

# A shortage must last this long, so that a burst starts nothing.
_SHORTAGE_TICKS = 10
# Between two removals, for the others to compute the streams that were moved to them.
_SETTLING_TICKS = 10


class Bounds(NamedTuple):
    least: int
    most: int


class Limits(NamedTuple):
    bounds: Mapping[StaffedRole, Bounds]
    # How long a worker must have been spare before it goes.
    surplus_ticks: int
    # Where workers change roles, only their sum is bounded.
    is_pooled: bool = False


class Hire(NamedTuple):
    worker: str
    role: StaffedRole


class Retire(NamedTuple):
    """It has nothing left to do. Stop it for good."""

    worker: str


ScalerAction = Hire | Retire | RouterAction


class Scaler:
    def __init__(self, router: Router, limits: Limits, workers: Mapping[str, Role]) -> None:
        """`workers` are there from the start, each with the role that it starts in."""
        self._router, self._limits = router, limits
        self.hired = dict(workers)
        self.leaving: str | None = None
        self._ticks_since_leaving = 0
        # No name is used twice, or an order for one worker could reach its successor.
        self._names_used = Counter(workers.values())
        # For each group of roles that is bounded together, how many workers it wanted at each tick, the latest last.
        crews = [tuple(limits.bounds)] if limits.is_pooled else [(role,) for role in limits.bounds]
        self._wanted = {crew: deque[int](maxlen=max(_SHORTAGE_TICKS, limits.surplus_ticks)) for crew in crews}

    def tick(self, stamp: int) -> list[ScalerAction]:
        """Call every TICK_S. `stamp` is for the orders to drain."""
        if self._router.gate.paused:
            return []
        self._ticks_since_leaving = 0 if self.leaving else self._ticks_since_leaving + 1
        actions, needed = self._see_off(stamp), self._router.demand.workers_needed
        for crew, wanted in self._wanted.items():
            least, most = (sum(one) for one in zip(*(self._limits.bounds[role] for role in crew), strict=True))
            wanted.append(min(most, max(least, sum(needed[role] for role in crew))))
            workers = [worker for worker in self.hired if self._role(worker) in crew]
            staff, history = [worker for worker in workers if not self._duty(worker).draining], list(wanted)
            if len(history) >= _SHORTAGE_TICKS:
                for _ in range(min(min(history[-_SHORTAGE_TICKS:]) - len(staff), most - len(workers))):
                    actions.append(self._hire(max(crew, key=lambda role: needed[role] - self._count(role))))
            is_spare = len(history) >= (ticks := self._limits.surplus_ticks) and max(history[-ticks:]) < len(staff)
            if is_spare and not self.leaving and self._ticks_since_leaving > _SETTLING_TICKS:
                actions += self._dismiss(staff, needed, stamp)
        return actions

    def _duty(self, worker: str) -> Duty:
        return self._router.membership.duty_of(worker, Duty(self.hired[worker]))

    def _role(self, worker: str) -> StaffedRole:
        return "prefill" if self._duty(worker).role == "prefill" else "decode"

    def _count(self, role: StaffedRole) -> int:
        return sum(self._role(worker) == role and not self._duty(worker).draining for worker in self.hired)

    def _hire(self, role: StaffedRole) -> Hire:
        worker = f"{role}-{self._names_used[role]}"
        self._names_used[role] += 1
        self.hired[worker] = role
        return Hire(worker, role)

    def _dismiss(self, staff: list[str], needed: Mapping[StaffedRole, int], stamp: int) -> list[ScalerAction]:
        """One that is not up goes first, and then the least busy of the role that has most to spare."""
        members = self._router.members
        if absent := [worker for worker in staff if worker not in members]:
            return [self._retire(absent[-1])]

        def rank(worker: str) -> tuple[int, int]:
            role = self._role(worker)
            return needed[role] - self._count(role), members[worker].status.running

        if not (spare := [worker for worker in reversed(staff) if self._can_do_without(members[worker])]):
            return []
        self.leaving = min(spare, key=rank)
        return [*self._router.set_draining(self.leaving, True, stamp)]

    def _can_do_without(self, member: Member) -> bool:
        """A decode worker needs another that takes requests as long."""
        others = (one for one in self._router.members.values() if one is not member and one.role != "prefill")
        edition = self._router.editions.current
        heirs = (one for one in others if one.responsive and not one.draining and one.edition == edition)
        return member.role == "prefill" or any(one.hello.max_length >= member.hello.max_length for one in heirs)

    def _see_off(self, stamp: int) -> list[ScalerAction]:
        if not (worker := self.leaving):
            return []
        member = self._router.members.get(worker)
        if not self._duty(worker).draining:
            # An operator has given it work again, so it must be spare for the whole time anew.
            self.leaving = None
            for wanted in self._wanted.values():
                wanted.clear()
            return []
        if member and not self._can_do_without(member):
            self.leaving = None
            return [*self._router.set_draining(worker, False, stamp)]
        return [self._retire(worker)] if member is None or member.is_idle else []

    def _retire(self, worker: str) -> Retire:
        del self.hired[worker]
        self.leaving = None
        return Retire(worker)

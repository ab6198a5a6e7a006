"""The product's `Scaler` in virtual time, and the checks on it and on roles that follow the traffic."""

from collections.abc import Callable

from baton.protocol.control import Role
from baton.router.actions import Reassigned
from baton.router.roles import HOLD_TICKS
from baton.router.router import TICK_S, Router
from baton.router.scaling import Hire, Limits, Retire, Scaler
from baton.sim.host import Host
from baton.sim.interpreter import VirtualRouter
from baton.sim.world import World

# Time for the last faults to pass, and for all that are spare to go.
_SETTLING_TICKS = 60


class MoveCheck:
    """For one router's moves."""

    def __init__(self, world: World, router: Router) -> None:
        self._world, self._router = world, router
        self._last: tuple[float, Role] | None = None

    def check(self, move: Reassigned) -> None:
        scenario, now = self._world.scenario, self._world.clock.now
        assert scenario.moves_roles, f"roles are fixed, but got {move}"
        staff = (one for one in self._router.members.values() if not one.draining)
        assert any(one.role != "prefill" for one in staff), "the last decode worker was moved"
        # Faults and other routers can leave it with no decode worker, which it must mend at once.
        if self._last and self._last[1] != move.role and scenario.keeps_its_links and scenario.routers == 1:
            assert now - self._last[0] >= HOLD_TICKS * TICK_S, "roles flap"
        self._last = now, move.role


class Employer:
    """As with Ray, it lives and dies with the only router."""

    def __init__(
        self,
        world: World,
        limits: Limits,
        front: VirtualRouter,
        router: Router,
        hosts: dict[str, Host],
        start_host: Callable[[str, Role], Host],
    ) -> None:
        self._world, self._limits, self._front, self._router = world, limits, front, router
        self._hosts, self._start_host = hosts, start_host
        self._scaler = Scaler(router, limits, {worker: role for worker, (role, _) in world.scenario.workers.items()})
        self.hires = self.retirements = self._calm_ticks = 0
        self._tick()

    def check_end(self) -> None:
        assert not self._scaler.leaving, "a drained worker was never removed"
        least = sum(bounds.least for bounds in self._limits.bounds.values())
        assert len(self._hosts) == least or self._world.scenario.faults, "an idle fleet kept its added workers"

    def _tick(self) -> None:
        for action in self._scaler.tick(self._world.clock.stamp):
            self._world.trace("scaler", action)
            if isinstance(action, Hire):
                self.hires += 1
                self._hosts[action.worker] = self._start_host(*action)
            elif isinstance(action, Retire):
                self._retire(action.worker)
            else:
                self._front.route([action])
        least, most = (sum(one) for one in zip(*self._limits.bounds.values(), strict=True))
        # The bounds of each role are restored one worker at a time after an operator changes a role.
        is_reassigned = any(fault.kind == "change_role" for fault in self._world.scenario.faults)
        assert least <= len(self._hosts) <= most or is_reassigned, "the fleet left its bounds"
        self._calm_ticks = 0 if self._router.needs_ticks else self._calm_ticks + 1
        if self._calm_ticks < _SETTLING_TICKS:
            self._world.clock.after(TICK_S, self._tick)

    def _retire(self, worker: str) -> None:
        self.retirements += 1
        member = self._router.members.get(worker)
        assert member is None or (member.draining and member.is_idle), f"{worker} was removed before it was drained"
        self._hosts.pop(worker).stop(silently=False)

"""Stands between a worker's process and its routers, so that each may outlive the others."""

from collections.abc import Collection
from typing import NamedTuple

from baton.protocol.control import (
    Adopt,
    Adopted,
    Declare,
    Duty,
    FromRouter,
    Goodbye,
    Greet,
    Hello,
    Join,
    Pause,
    Ping,
    Report,
    Role,
    Stage,
    Staged,
)
from baton.worker.accord import Accord
from baton.worker.actions import Exit
from baton.worker.lines import (
    Dial,
    GiveUp,
    HangUp,
    LiaisonAction,
    Line,
    LineState,
    SetTimer,
    TellProcess,
    TellRouter,
    Tenant,
    Waiting,
)
from baton.worker.switchboard import DIGEST_TIMER, Switchboard

_FIRST_RETRY_S, _LONGEST_RETRY_S, _REFUSED_RETRY_S = 0.05, 1.0, 15.0
_ROLL_TIMER, _ROLL_DEADLINE_S = "roll", 10.0
_GREETING_TIMER, _GREETING_DEADLINE_S = "greeting", 5.0
_RETRY_TIMER = "retry "


class _Process(NamedTuple):
    switchboard: Switchboard
    accord: Accord


class Liaison:
    def __init__(self, worker: str, role: Role, incarnation: str, model: str) -> None:
        self._worker, self._incarnation, self._model = worker, incarnation, model
        self.duty, self._pause = Duty(role), Pause()
        self._lines: dict[str, Line] = {}
        # For the lines that are open, by address.
        self._tenants: dict[str, Tenant] = {}
        self._process: _Process | None = None
        self._awaits_hello = self._is_calling_roll = self._calls_roll_again = False

    def set_addresses(self, addresses: Collection[str]) -> list[LiaisonAction]:
        """A router that is no longer listed may still be finishing its requests, so its link stays until it ends."""
        for address in addresses:
            self._lines.setdefault(address, Line(address, _FIRST_RETRY_S))
        for line in list(self._lines.values()):
            line.is_listed = line.address in addresses
            if not line.is_listed and line.state in (LineState.WANTED, LineState.RESTING):
                del self._lines[line.address]
        return self._dial()

    def reached(self, address: str, router: str) -> list[LiaisonAction]:
        line = self._lines[address]
        line.router = router
        if self._process is None or self._has_twin(line):
            return [self._hang_up(line)]
        line.state = LineState.GREETING
        return self._greet()

    def link_ended(self, address: str, problem: str = "", *, is_refused: bool = False) -> list[LiaisonAction]:
        """`problem` says why it could not join. It is empty if it had joined, or has itself hung up."""
        line, actions = self._lines[address], self._evict(address)
        if not problem and line.state is not LineState.CLOSING:
            actions.append(Waiting(address, "the link broke"))
        elif problem and problem != line.problem:
            actions.append(Waiting(address, problem))
        line.state, line.problem, line.is_refused = LineState.RESTING, problem, is_refused
        line.retry_s = min(2 * line.retry_s, _LONGEST_RETRY_S) if problem else _FIRST_RETRY_S
        line.router = "" if problem else line.router
        lines = self._lines.values()
        refusing = next((one for one in lines if one.is_refused and one.state is not LineState.OPEN), None)
        if refusing and not self._has_hope():
            return [GiveUp(refusing.address, refusing.problem)]
        retry_s = _REFUSED_RETRY_S if is_refused else line.retry_s
        if not line.is_listed:
            del self._lines[address]
        return [*actions, SetTimer(_RETRY_TIMER + address, retry_s), *self._dial()]

    def from_router(self, address: str, message: FromRouter) -> list[LiaisonAction]:
        if (tenant := self._tenants.get(address)) is None or self._process is None:
            return []
        tenant.has_spoken = True
        if isinstance(message, Duty):
            before, self.duty = self.duty, self.duty.merged(message)
            return [*self._tell_all(self.duty), *self._call_roll()] if self.duty != before else []
        if isinstance(message, Pause):
            return self._note_pause(self._process, tenant, message)
        if isinstance(message, Declare | Stage | Adopt):
            actions = self._process.accord.from_router(tenant, message)
            return actions + (self._call_roll() if self._process.accord.is_waiting else [])
        return self._process.switchboard.from_router(tenant, message)

    def from_process(self, message: Hello | Report | Staged | Adopted) -> list[LiaisonAction]:
        if self._process is None:
            if not isinstance(message, Hello):
                return []
            self._process = _Process(Switchboard(self._tenants, message.status), Accord(self._tenants, message.edition))
            return self._dial()
        if isinstance(message, Report):
            return self._process.switchboard.from_process(message)
        if isinstance(message, Hello):
            self._awaits_hello = False
            return [] if self._process.accord.is_adopting else self._join(self._process, message)
        return [*self._process.accord.from_process(message), *self._greet()]

    def process_gone(self, fault: str | None) -> list[LiaisonAction]:
        """`fault` is None if it left in good order."""
        culprits = self._process.switchboard.possible_culprits() if self._process and fault else ()
        reason = "it died while running another router's requests" if fault else "it was told to stop"
        goodbyes = [TellRouter(one.address, Goodbye(reason)) for one in self._tenants.values() if one not in culprits]
        self._process, self._awaits_hello = None, False
        self._tenants.clear()
        return [*goodbyes, *map(self._hang_up, self._linked())]

    def timer_fired(self, name: str) -> list[LiaisonAction]:
        if name.startswith(_RETRY_TIMER):
            if (line := self._lines.get(name.removeprefix(_RETRY_TIMER))) and line.state is LineState.RESTING:
                line.state = LineState.WANTED
            return self._dial()
        if name == _ROLL_TIMER:
            return self._check_roll()
        if self._process is None:
            return []
        if name == DIGEST_TIMER:
            return self._process.switchboard.send_digests()
        return [Exit(f"it did not answer for {_GREETING_DEADLINE_S:g} s")] if self._awaits_hello else []

    def _tell_all(self, message: Duty | Pause | Ping) -> list[LiaisonAction]:
        return [TellRouter(address, message) for address in self._tenants]

    def _note_pause(self, process: _Process, tenant: Tenant, pause: Pause) -> list[LiaisonAction]:
        tenant.still_in, actions = pause.stamp * pause.is_still, process.switchboard.note_others()
        if pause.follows(self._pause):
            self._pause = Pause(pause.mode, pause.stamp)
            actions += self._tell_all(self._pause) + self._call_roll()
        return actions

    def _call_roll(self) -> list[LiaisonAction]:
        """For when one router depends on the others. A frozen one keeps its link, and would hold them up for good."""
        # A router that has answered this call may have frozen since.
        self._calls_roll_again = self._is_calling_roll
        if self._is_calling_roll or len(self._tenants) < 2:
            return []
        self._is_calling_roll = True
        for tenant in self._tenants.values():
            tenant.has_spoken = False
        return [*self._tell_all(Ping()), SetTimer(_ROLL_TIMER, _ROLL_DEADLINE_S)]

    def _check_roll(self) -> list[LiaisonAction]:
        self._is_calling_roll, tenants = False, self._tenants.values()
        actions: list[LiaisonAction] = [HangUp(tenant.address) for tenant in tenants if not tenant.has_spoken]
        if self._process and not actions:
            goodbye = Goodbye("it must first finish another router's replies on earlier weights")
            for tenant in self._process.accord.in_the_way():
                actions += [TellRouter(tenant.address, goodbye), HangUp(tenant.address)]
        is_pausing = self._pause.mode and any(tenant.still_in != self._pause.stamp for tenant in tenants)
        is_waiting = self._calls_roll_again or is_pausing or (self._process and self._process.accord.is_waiting)
        return [*actions, *(self._call_roll() if is_waiting else ())]

    def _dial(self) -> list[LiaisonAction]:
        if self._process is None:
            return []
        wanted = [line for line in self._lines.values() if line.state is LineState.WANTED and not self._has_twin(line)]
        for line in wanted:
            line.state = LineState.DIALLING
        return [Dial(line.address) for line in wanted]

    def _has_hope(self) -> bool:
        """Some router is joined, or has not been tried since it was."""
        return bool(self._tenants) or not all(line.problem for line in self._lines.values())

    def _has_twin(self, line: Line) -> bool:
        """Two addresses may lead to one router, which takes a second link for a sign that the first is dead."""
        return any(one.router == line.router for one in self._linked())

    def _linked(self) -> list[Line]:
        return [line for line in self._lines.values() if line.state in (LineState.GREETING, LineState.OPEN)]

    def _greet(self) -> list[LiaisonAction]:
        """Also shows whether it was the process, and not the network, that fell silent."""
        if self._awaits_hello or all(line.state is not LineState.GREETING for line in self._lines.values()):
            return []
        self._awaits_hello = True
        return [TellProcess(Greet()), SetTimer(_GREETING_TIMER, _GREETING_DEADLINE_S)]

    def _join(self, process: _Process, hello: Hello) -> list[LiaisonAction]:
        actions: list[LiaisonAction] = []
        process.switchboard.status = hello.status
        # A router that replaces the only one is not paused.
        self._pause = self._pause if self._tenants else Pause()
        join = Join(self._worker, self.duty, self._incarnation, hello, self._model, self._pause)
        for line in [line for line in self._lines.values() if line.state is LineState.GREETING]:
            line.state, self._tenants[line.address] = LineState.OPEN, Tenant(line.address)
            actions.append(TellRouter(line.address, join))
        return [*actions, *process.switchboard.note_others()]

    def _hang_up(self, line: Line) -> HangUp:
        line.state = LineState.CLOSING
        return HangUp(line.address)

    def _evict(self, address: str) -> list[LiaisonAction]:
        if (tenant := self._tenants.pop(address, None)) and self._process:
            return [*self._process.switchboard.evict(tenant), *self._process.accord.evict(tenant)]
        return []

"""The router and its local workers, on an event loop."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, assert_never

from baton.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from baton.core.request import Request, Update
from baton.handoff.control import Counters, Hello, PoolStatus, Report, WorkerStatus
from baton.router.router import TICK_S, Expel, Router, RouterAction, Tell
from baton.serve.deployment import prepare
from baton.serve.options import Options
from baton.serve.supervisor import Process, Supervisor

_SETUP_SENT_S = 0.05


class LocalEngine:
    """Loads the model when it is made, and serves inside `async with`.

    Make it on the thread that runs its loop: the workers die with the thread that started them.
    """

    def __init__(self, model: str, options: Options) -> None:
        self._processes = [Process() for _ in options.workers()]
        try:
            self.deployment = prepare(model, options)
        except BaseException:
            for process in self._processes:
                process.end()
            raise
        self.accepting = True
        self._max_waiting = options.max_waiting
        rows = sum(setup.config.max_sequences for setup in self.deployment.workers if setup.role != "prefill")
        self._most_requests = rows + options.max_waiting
        self._router = Router(options.max_waiting)
        self._supervisors: dict[str, Supervisor] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._listeners: dict[str, Callable[[Update], object]] = {}
        self._request_numbers = itertools.count()
        self._ticking = False

    async def __aenter__(self) -> "LocalEngine":
        for setup, process in zip(self.deployment.workers, self._processes, strict=True):
            callbacks = partial(self._from_worker, setup.id), partial(self._worker_gone, setup.id)
            self._supervisors[setup.id] = Supervisor(setup, self.deployment.weights.fd, process, *callbacks)
        self._tasks = [asyncio.create_task(supervisor.run()) for supervisor in self._supervisors.values()]
        try:
            # Once the workers have their setups, so that it overlaps with their start.
            await asyncio.sleep(_SETUP_SENT_S)
            self.deployment.prompter.compiler.index_vocabulary()
            await asyncio.gather(*(supervisor.first_boot for supervisor in self._supervisors.values()))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.abort_requests()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def submit(self, requests: Sequence[Request], on_update: Callable[[Update], object]) -> list[str]:
        if not self.accepting:
            raise UnavailableError("the engine is shutting down")
        if len(requests) > self._most_requests:
            limit = f"--max-num-seqs and --max-waiting allow {self._most_requests}"
            raise InvalidRequestError(f"{len(requests)} choices can never be taken at once: {limit}", "n")
        if not self._router.has_room_for(len(requests)):
            raise OverloadedError(f"the queue is full: its limit is {self._max_waiting} requests (--max-waiting)")
        ids = [f"r{next(self._request_numbers)}" for _ in requests]
        for request_id, request in zip(ids, requests, strict=True):
            self._listeners[request_id] = on_update
            self._carry_out(self._router.submit(request_id, request))
        return ids

    def cancel(self, request_id: str) -> None:
        self._carry_out(self._router.cancel(request_id))

    def abort_requests(self) -> None:
        """Ends every request with an error, and takes no more."""
        self.accepting = False
        listeners, self._listeners = self._listeners, {}
        for request_id, listener in listeners.items():
            listener(Update(request_id, [], 0, "error", "the engine shut down before the reply was finished"))
            self.cancel(request_id)

    def healthy(self) -> bool:
        self._carry_out(self._router.probe())
        return self.accepting and self._router.healthy

    def status(self) -> dict[str, Any]:
        workers = [self._worker_status(supervisor) for supervisor in self._supervisors.values()]
        return {"requests": len(self._router.jobs), "workers": workers}

    def _worker_status(self, supervisor: Supervisor) -> dict[str, Any]:
        setup, process = supervisor.setup, supervisor.process
        if member := self._router.members.get(setup.id):
            state, status = "ready" if member.responsive else "stuck", member.status
        else:
            empty = {kind: PoolStatus(total, 0, 0, 0) for kind, total in setup.config.pool_sizes.items()}
            state, status = "starting", WorkerStatus(False, 0, 0, empty, Counters())
        return {
            "id": setup.id,
            "role": setup.role,
            "pid": process.pid if process else None,
            "state": state,
            "restarts": supervisor.restarts,
            "running": status.running,
            "waiting": status.waiting,
            "pools": status.pools,
            "counters": status.counters,
        }

    def _from_worker(self, worker: str, message: Hello | Report) -> None:
        if isinstance(message, Hello):
            self._carry_out(self._router.join(worker, self._supervisors[worker].setup.role, message))
        else:
            self._carry_out(self._router.report(worker, message))

    def _worker_gone(self, worker: str, fault: str | None) -> None:
        self._carry_out(self._router.leave(worker, fault))

    def _tick(self) -> None:
        self._ticking = False
        self._carry_out(self._router.tick())

    def _carry_out(self, actions: list[RouterAction]) -> None:
        for action in actions:
            match action:
                case Update():
                    find = self._listeners.pop if action.finish else self._listeners.get
                    if listener := find(action.request, None):
                        listener(action)
                case Tell(worker, message):
                    self._supervisors[worker].send(message)
                case Expel(worker, reason):
                    self._supervisors[worker].expel(reason)
                case _:
                    assert_never(action)
        if self._router.needs_ticks and not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(TICK_S, self._tick)

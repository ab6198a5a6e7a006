"""An engine whose workers are processes of its own."""

import asyncio
from functools import partial
from typing import Any, Self

from baton.deploy.deployment import prepare
from baton.deploy.options import Options
from baton.deploy.setup import Wiring
from baton.engine.base import RouterEngine
from baton.node.launching import early_workers
from baton.node.staging import Stager
from baton.node.supervisor import Supervisor
from baton.protocol.control import Adopted, Counters, Duty, Hello, Join, PoolStatus, Report, Role, Staged, ToWorker


class LocalEngine(RouterEngine):
    """Loads the model when it is made. Make it on the thread that runs its loop: the workers die with that thread."""

    def __init__(self, model: str, options: Options, wiring: Wiring, model_name: str) -> None:
        with early_workers(own.tensor_parallel_size for _, _, own in options.workers()) as self._processes:
            self._deployment = prepare(model, options, options.workers(), wiring)
        super().__init__(self._deployment.front, options, wiring.secret, model_name)
        self._supervisors: dict[str, Supervisor] = {}

    async def __aenter__(self) -> Self:
        stager = Stager(self._deployment.shelf)
        for setup, processes in zip(self._deployment.workers, self._processes, strict=True):
            on_message, on_gone = partial(self._from_worker, setup.id), partial(self._leave, setup.id)
            self._supervisors[setup.id] = Supervisor(setup, stager, processes, on_message, on_gone)
            self._tasks.spawn(self._supervisors[setup.id].run())
        try:
            await asyncio.gather(*(supervisor.first_boot for supervisor in self._supervisors.values()))
        except BaseException:
            await self.__aexit__()
            raise
        self._most_rows = self._router.decode_rows
        return self

    async def __aexit__(self, *_: object) -> None:
        await super().__aexit__()
        self._deployment.shelf.release()

    def describe(self) -> list[str]:
        return self._deployment.describe()

    def _worker_statuses(self) -> list[dict[str, Any]]:
        return [self._status_of(worker) | own_details(one) for worker, one in self._supervisors.items()]

    def _status_of(self, worker: str) -> dict[str, Any]:
        if member := self._router.members.get(worker):
            return self._member_status(member)
        supervisor = self._supervisors[worker]
        return starting_status(supervisor, self._router.membership.duty_of(worker, Duty(supervisor.setup.role)).role)

    def _tell(self, worker: str, message: ToWorker) -> None:
        self._supervisors[worker].send(message)

    def _expel(self, worker: str, reason: str) -> None:
        self._supervisors[worker].expel(reason)

    def _from_worker(self, worker: str, message: Hello | Report | Staged | Adopted) -> None:
        if isinstance(message, Hello):
            self._join(Join(worker, Duty(self._supervisors[worker].setup.role), message.peer.name, message))
        else:
            self._report(worker, message)


def own_details(supervisor: Supervisor) -> dict[str, Any]:
    """What `/status` adds for a worker that the server itself has started."""
    return {"page_tokens": supervisor.setup.config.spec.page_tokens, "restarts": supervisor.restarts}


def starting_status(supervisor: Supervisor, role: Role) -> dict[str, Any]:
    setup, ranks = supervisor.setup, supervisor.ranks
    return {
        "id": setup.id,
        "role": role,
        "pid": ranks[0].pid,
        "ranks": ranks,
        "host": None,
        "hardware": None,
        "kernels": setup.backend.kernels,
        "state": "starting",
        "running": 0,
        "waiting": 0,
        "pools": {kind: PoolStatus(total, 0, 0, 0) for kind, total in setup.config.pool_sizes.items()},
        "counters": Counters(),
        "stored_cache": None,
        "transports": {},
        "routers": 1,
    }

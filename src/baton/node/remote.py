"""`baton worker`: a worker whose routers are found by their names, on any host."""

import asyncio
from collections.abc import Sequence
from functools import partial

from baton.deploy.deployment import prepare
from baton.deploy.options import Options
from baton.deploy.setup import Wiring
from baton.models.hub import describe_model
from baton.node.joined import JoinedWorker, Way, describe_failure
from baton.node.launching import early_workers
from baton.node.staging import Stager
from baton.protocol.control import Role
from baton.transport.joining import RouterAddress, reach_router, resolve
from baton.worker.lines import Waiting

_RESOLVE_S = 2.0


class RemoteWorker(JoinedWorker):
    """It holds the weights, so the process is restarted without loading them."""

    def __init__(
        self, model: str, options: Options, name: str, role: Role, routers: Sequence[RouterAddress], wiring: Wiring
    ) -> None:
        with early_workers([options.tensor_parallel_size]) as (processes,):
            self.deployment = prepare(model, options, [(name, role, options)], wiring, shares_host=True)
        (setup,) = self.deployment.workers
        super().__init__(setup, Stager(self.deployment.shelf), processes, describe_model(model, options.revision))
        self._routers = set(routers)
        # What each router that was given last resolved to, and how many fronts each of those last said it has.
        self._found: dict[RouterAddress, list[RouterAddress]] = {}
        self._fronts: dict[RouterAddress, int] = {}
        # By the liaison's addresses.
        self._listed: dict[str, RouterAddress] = {}

    def _find_routers(self) -> None:
        for router in self._routers:
            self._tasks.spawn(self._keep_resolving(router))

    def _way_to(self, address: str) -> Way:
        router = self._listed[address]
        return partial(reach_router, router, self._setup.wiring.secret, partial(self._count_fronts, router))

    async def _keep_resolving(self, router: RouterAddress) -> None:
        """While a name does not resolve, its last addresses stand."""
        last_problem = ""
        while True:
            try:
                self._found[router], last_problem = await resolve(router), ""
            except OSError as error:
                self._found.setdefault(router, [])
                if last_problem != (last_problem := describe_failure(error)):
                    self._carry_out([Waiting(str(router), last_problem)])
            # Or a refusal by the first router could pass for one by all.
            if self._found.keys() == self._routers:
                self._list_addresses()
            await asyncio.sleep(_RESOLVE_S)

    def _count_fronts(self, router: RouterAddress, count: int) -> None:
        self._fronts[router._replace(front=0)] = count
        self._list_addresses()

    def _list_addresses(self) -> None:
        self._fronts = {one: self._fronts.get(one, 1) for some in self._found.values() for one in some}
        fronts = (one._replace(front=front) for one, count in self._fronts.items() for front in range(count))
        self._listed = {str(one): one for one in fronts}
        self._set_addresses(self._listed)

"""A worker that the fronts' parent has started itself."""

import socket
from collections.abc import Sequence
from functools import partial

from baton.deploy.setup import WorkerSetup
from baton.engine.census import OwnWorker
from baton.engine.local import own_details, starting_status
from baton.node.joined import JoinedWorker, Way
from baton.node.launching import Process
from baton.node.staging import Stager
from baton.serve.fronts.keeper import Keeper
from baton.transport.joining import greet_router
from baton.transport.sockets import prepared
from baton.worker.switchboard import DIGEST_TIMER


class SharedWorker(JoinedWorker):
    # The end of a front or a worker is logged once, by whatever restarts it.
    logs_lines = False

    def __init__(
        self, setup: WorkerSetup, stager: Stager, processes: list[Process], model: str, keepers: Sequence[Keeper]
    ) -> None:
        super().__init__(setup, stager, processes, model)
        self._keepers = {keeper.name: keeper for keeper in keepers}

    def describe(self) -> OwnWorker:
        return OwnWorker(own_details(self._supervisor), starting_status(self._supervisor, self.role))

    def send_digests(self) -> None:
        """Ahead of their time, so that the fronts know all that this process does."""
        self._carry_out(self._liaison.timer_fired(DIGEST_TIMER))

    def _find_routers(self) -> None:
        self._set_addresses(self._keepers)

    def _way_to(self, address: str) -> Way:
        return partial(self._reach, self._keepers[address])

    async def _reach(self, keeper: Keeper) -> tuple[socket.socket, str]:
        await keeper.is_up.wait()
        ours, theirs = map(prepared, socket.socketpair())
        keeper.give_worker(theirs)
        try:
            return ours, await greet_router(ours, self._setup.wiring.secret)
        except BaseException:
            ours.close()
            raise

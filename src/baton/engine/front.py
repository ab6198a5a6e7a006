"""The engine in one of a server's several fronts."""

from collections.abc import Callable
from typing import Any

import msgspec

from baton.deploy.front import Front
from baton.deploy.options import Options
from baton.engine.census import Account, Census, Seen
from baton.engine.cluster import ClusterEngine
from baton.protocol.control import Join, Report, WorkerStatus
from baton.telemetry.ledger import merged_activity
from baton.telemetry.metrics import Totals


class FrontEngine(ClusterEngine):
    def __init__(
        self,
        model: str,
        options: Options,
        secret: bytes,
        model_name: str,
        front: Front,
        *,
        started_at: float,
        has_own_workers: bool,
        on_workers_changed: Callable[[], object],
    ) -> None:
        """`started_at` is the server's, by the wall clock."""
        super().__init__(model, options, secret, model_name, front)
        self._metrics.series.created_at = started_at
        self.steering.has_siblings = True
        self._has_own_workers, self._on_workers_changed = has_own_workers, on_workers_changed

    def account(self, *, is_done: bool) -> Account:
        members = self._router.members.values()
        workers = {one.id: Seen(one.hello.peer.name, one.status, len(one.jobs)) for one in members}
        return Account(self._metrics.series.tally, self.load(), workers, bool(self.rows), self.is_stopping, is_done)

    def catch_up(self, census: Census) -> None:
        """Another front may have sent a reply that this one would hear of only with the worker's next digest."""
        for worker, seen in (pair for account in census.accounts for pair in account.workers.items()):
            member = self._router.members.get(worker)
            if member and member.hello.peer.name == seen.process and _progress(seen.status) > _progress(member.status):
                self._report(worker, Report([], seen.status, others=member.others, is_fresh=False))

    def metrics_of(self, census: Census) -> bytes:
        """Counts those that wait as `Router.waiting_count` does, but over all fronts."""
        requests = waiting = sum(account.requests for account in census.accounts)
        waiting -= sum(seen.requests for account in census.accounts for seen in account.workers.values())
        for member in self._router.decoders:
            placed = sum(one.workers[member.id].requests for one in census.accounts if member.id in one.workers)
            waiting += min(member.status.waiting, placed)
        return self._metrics.render(Totals(census.tally, requests - waiting, waiting))

    def _note_joined(self, join: Join, host: str) -> None:
        if not self._has_own_workers:
            super()._note_joined(join, host)
        self._on_workers_changed()

    def _note_left(self, worker: str, reason: str) -> None:
        if not self._has_own_workers:
            super()._note_left(worker, reason)
        self._on_workers_changed()

    def _fit_limit(self) -> None:
        """The server's own workers were sized before they started, and those that are away come back."""
        if not self._has_own_workers:
            super()._fit_limit()


class WholeServer:
    """What is not added up here is the same at every front."""

    def __init__(self, engine: FrontEngine, census: Census) -> None:
        self._engine, self._census = engine, census
        engine.catch_up(census)

    def status(self) -> dict[str, Any]:
        status = self._engine.status()
        status.update(requests=self.load(), fronts=self._census.fronts)
        if own := self._census.own_workers:
            members = {worker["id"]: worker for worker in status["workers"]}
            status["workers"] = [members.get(worker, one.while_starting) | one.details for worker, one in own.items()]
        return status

    def load(self) -> int:
        return sum(account.requests for account in self._census.accounts)

    def metrics(self) -> bytes:
        return self._engine.metrics_of(self._census)

    def activity(self) -> dict[str, Any]:
        return merged_activity(self._census.activities)


def _progress(status: WorkerStatus) -> int:
    return sum(msgspec.structs.astuple(status.counters))

"""Has Ray place, restart, add and remove the workers. Requests and state do not pass through Ray."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import importlib
import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

import uvloop

from baton.backends.choose import needs_native
from baton.core.errors import BatonError, StartupError
from baton.deploy.options import Options
from baton.deploy.setup import Wiring
from baton.deploy.stored import store_config
from baton.engine.cluster import ClusterEngine
from baton.models.hub import from_anywhere
from baton.node.hide_torch import hide_torch
from baton.node.remote import RemoteWorker
from baton.protocol.control import Role
from baton.router.router import TICK_S
from baton.router.scaling import Hire, Limits, Retire, Scaler
from baton.telemetry.logs import configure_log
from baton.transport.joining import RouterAddress
from baton.transport.sockets import accept_forever, is_loopback, listen

_NOTICE_S, _STOPPING_S = 30, 8
_logger = logging.getLogger("baton")


class WorkerActor:
    """Ray makes it anew, with the same arguments, wherever there is room."""

    def __init__(
        self, model: str, options: Options, name: str, role: Role, router: RouterAddress, wiring: Wiring
    ) -> None:
        configure_log(wiring.log_format, wiring.log_requests)
        hide_torch()
        self._failure: concurrent.futures.Future[str] = concurrent.futures.Future()
        self._stopping: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def run_until_stopped(worker: RemoteWorker) -> None:
            running, loop = asyncio.create_task(worker.run()), asyncio.get_running_loop()
            self._stopping.add_done_callback(lambda _: loop.call_soon_threadsafe(running.cancel))
            with contextlib.suppress(asyncio.CancelledError):
                await running

        def work() -> None:
            try:
                uvloop.run(run_until_stopped(RemoteWorker(model, options, name, role, [router], wiring)))
            except BatonError as error:
                _logger.error("%s gave up: %s", name, error)
                self._failure.set_result(str(error))
            finally:
                # Time for `failure` to be read. Then Ray tries again.
                threading.Timer(_NOTICE_S, os._exit, [1]).start()

        self._thread = threading.Thread(target=work, name="worker", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns once the worker has stored what was pending."""
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._stopping.set_result(None)
        self._thread.join()

    def failure(self) -> str:
        """Returns only if the worker gives up."""
        return self._failure.result()


class RayEngine(ClusterEngine):
    def __init__(
        self, model: str, options: Options, wiring: Wiring, model_name: str, address: str, limits: Limits | None = None
    ) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            self._ray = importlib.import_module("ray")
        except ImportError as error:
            raise StartupError('--ray needs Ray: install the extra with pip install ".[ray]"') from error
        decoding = next(own for _, role, own in options.workers() if role != "prefill")
        super().__init__(model, decoding, wiring.secret, model_name)
        # Each node finds the model by itself, and may have another working folder.
        self._model = from_anywhere(model)
        adapters = [f"{name}={from_anywhere(path)}" for name, path in options.adapter_paths.items()]
        tokenizer = options.tokenizer and from_anywhere(options.tokenizer)
        self._options = dataclasses.replace(options, tokenizer=tokenizer, lora_modules=adapters or None)
        self._wiring, self._limits = wiring, limits
        # One call waits for a failure all along.
        settings = {"max_restarts": -1, "max_task_retries": -1, "max_concurrency": 2, "scheduling_strategy": "SPREAD"}
        self._actor_class = self._ray.remote(**settings)(WorkerActor)
        self._actors: dict[str, Any] = {}
        try:
            self._ray.init(address, logging_level=logging.ERROR)
        # Ray has no common base for these.
        except Exception as error:
            raise StartupError(f"cannot connect to Ray at {address}: {str(error).strip().splitlines()[0]}") from error

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        host = self._ray.util.get_node_ip_address()
        listener = listen(host, 0)
        self._tasks.spawn(accept_forever(listener, self.admit))
        self._address = RouterAddress(host, listener.getsockname()[1], speaks_http=False)
        try:
            self._survey_nodes()
            # The widest first, or narrow ones could leave no node with room for them.
            workers = sorted(self._options.workers(), key=lambda worker: -worker[2].tensor_parallel_size)
            self._needs = [self._place(name, role) for name, role, _ in workers]
            await self._wait_for_workers()
        except BaseException:
            await self.__aexit__()
            raise
        if self._limits:
            self._tasks.spawn(
                self._scale(Scaler(self._router, self._limits, {name: role for name, role, _ in workers}))
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        await super().__aexit__()
        if self._actors and any(own.cache_dir for _, _, own in self._options.workers()):
            stops = [actor.stop.remote() for actor in self._actors.values()]
            self._ray.wait(stops, num_returns=len(stops), timeout=_STOPPING_S)
        # The actors end with the job that owns them.
        self._ray.shutdown()

    def describe(self) -> list[str]:
        return self._needs

    def _survey_nodes(self) -> None:
        """By default, the CPUs are shared out among the most workers that there may be."""
        nodes, options = [node["Resources"] for node in self._ray.nodes() if node["Alive"]], self._options
        native = needs_native(options.backend) or options.device == "cpu"
        self._has_gpus = options.device == "cuda" or (not native and any(node.get("GPU") for node in nodes))
        sizes = [own.tensor_parallel_size for _, _, own in options.workers()]
        if self._limits:
            for role, (least, most) in self._limits.bounds.items():
                sizes += [options.for_role(role).tensor_parallel_size] * (most - least)
        self._usual_threads = 1 if self._has_gpus else fair_threads([node.get("CPU", 0) for node in nodes], sizes)

    def _place(self, name: str, role: Role) -> str:
        """Returns what it asks of Ray, in words. One actor holds all of a worker's ranks, so they share a node."""
        own, router = self._options.for_role(role), self._address
        size = own.tensor_parallel_size
        threads, gpus = (
            size * max(1, own.threads // size if own.threads else self._usual_threads),
            size * self._has_gpus,
        )
        own = dataclasses.replace(own, threads=threads, device="cuda" if gpus else "cpu")
        if store := store_config(own):
            own = dataclasses.replace(own, cache_dir=store.folder)
        wiring = dataclasses.replace(self._wiring, host=router.host if is_loopback(router.host) else "")
        # Actors get their node's environment, and not this one.
        environment = {"env_vars": {"BATON_ISA": isa}} if (isa := os.environ.get("BATON_ISA")) else None
        actor = self._actor_class.options(num_cpus=threads, num_gpus=gpus, runtime_env=environment)
        self._actors[name] = actor.remote(self._model, own, name, role, router, wiring)
        return f"{name}: a Ray actor with {threads} CPU{f' and {gpus} GPU' * bool(gpus)}"

    async def _scale(self, scaler: Scaler) -> None:
        while not self.is_stopping:
            leaving = scaler.leaving
            for action in scaler.tick(time.time_ns()):
                if isinstance(action, Hire):
                    _logger.info("adding %s", self._place(*action))
                elif isinstance(action, Retire):
                    self._tasks.spawn(self._remove(action.worker))
                else:
                    self._carry_out([action])
            if scaler.leaving not in (None, leaving):
                _logger.info("%s is no longer needed, and is drained", scaler.leaving)
            await asyncio.sleep(TICK_S)

    async def _remove(self, worker: str) -> None:
        actor = self._actors[worker]
        if worker in self._router.members:
            # Whether it fails or is late, it goes.
            await asyncio.gather(asyncio.wait_for(actor.stop.remote(), _STOPPING_S), return_exceptions=True)
        self._ray.kill(self._actors.pop(worker))
        _logger.info("removed %s", worker)

    async def _wait_for_workers(self) -> None:
        """There is no deadline, because an autoscaler may yet bring nodes."""
        failures = {asyncio.ensure_future(actor.failure.remote()): name for name, actor in self._actors.items()}
        try:
            while missing := [name for name in self._actors if name not in self._router.members]:
                self._joined.clear()
                joining = asyncio.ensure_future(self._joined.wait())
                done, _ = await asyncio.wait([joining, *failures], timeout=_NOTICE_S, return_when="FIRST_COMPLETED")
                joining.cancel()
                for failure in done & failures.keys():
                    cause = str(failure.exception() or failure.result()).strip().splitlines()[-1]
                    raise StartupError(f"{failures[failure]} did not start: {cause}")
                if not done:
                    _logger.info("still waiting for %s; `ray status` shows unmet needs", ", ".join(missing))
        finally:
            for failure in failures:
                failure.cancel()


def fair_threads(node_cpus: Sequence[float], sizes: Sequence[int]) -> int:
    """The most threads for each rank with which workers of these sizes fit on these nodes."""

    def fit(threads: int) -> bool:
        spare = sorted(node_cpus) or [0]
        for size in sorted(sizes, reverse=True):
            spare = sorted([*spare[:-1], spare[-1] - size * threads])
        return spare[0] >= 0

    return next(filter(fit, range(math.floor(max(node_cpus, default=1)), 0, -1)), 1)

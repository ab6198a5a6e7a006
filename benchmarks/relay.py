"""What a token and a request cost a router, alone and beside others. Stand-in workers sit behind real liaisons."""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil
import uvloop
from harness import MODEL, Server, prompts, serve

from baton.core.request import Token
from baton.deploy.front import load_front_alone
from baton.deploy.options import Options
from baton.node.joined import JoinedWorker, Way
from baton.protocol.control import Cancel, Counters, Greet, Hello, Output, Report, Submit, ToWorker, WorkerStatus
from baton.protocol.messages import Peer
from baton.transport.joining import RouterAddress, reach_router

WORKERS, STREAMS, WARM_UP_S, MEASURED_S = 8, 1000, 1, 5
# While streams come and go.
CALM_STEP_S = 0.5
STATUS = WorkerStatus(False, 0, 0, {}, Counters())
BODIES = {
    "completions": {"prompt": [5] * 8},
    "chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}
os.environ["BATON_SECRET"] = secret = os.urandom(16).hex()


class StandIn(JoinedWorker):
    """In the place of its own process, it gives each of its requests a token every step."""

    step_s = CALM_STEP_S

    def __init__(self, name: str, routers: list[RouterAddress], identity: dict[str, str]) -> None:
        super().__init__(SimpleNamespace(id=name, role="both"), None, [], MODEL)
        self._supervisor, self._routers = self, {str(router): router for router in routers}
        self._hello = Hello(Peer(name), identity, 8192, 256, STATUS)
        self._tokens = [[Token(word)] for word in prompts().fresh(1000)]
        self._left: dict[str, int] = {}

    async def run(self) -> None:
        self._say(self._hello)
        self._set_addresses(self._routers)
        while True:
            # Steps that it is too late for are left out.
            await asyncio.sleep(self.step_s - time.monotonic() % self.step_s + 0.001)
            self.step()

    def step(self) -> None:
        left, self._left = self._left, {attempt: count - 1 for attempt, count in self._left.items() if count > 1}
        outputs = [Output(one, self._tokens[n], 0, "length" if n == 1 else None) for one, n in left.items()]
        self._say(Report(outputs, STATUS))

    def send(self, message: ToWorker) -> None:
        if isinstance(message, Submit):
            self._left[message.attempt] = message.request.max_length - len(message.request.tokens)
        elif isinstance(message, Cancel):
            self._left[message.attempt] = 1
        elif isinstance(message, Greet):
            asyncio.get_running_loop().call_soon(self._say, self._hello)

    def _say(self, message: Hello | Report) -> None:
        self._carry_out(self._liaison.from_process(message))

    def _way_to(self, address: str) -> Way:
        return partial(reach_router, self._routers[address], secret.encode())


class Client:
    """It reads only now and then. On loopback, the router would pay for waking it at every token."""

    def __init__(self, address: RouterAddress) -> None:
        self.tokens = self.writes = 0
        self.sock = socket.create_connection((address.host, address.port))

    def ask(self, route: str, **fields: object) -> None:
        body = json.dumps({**BODIES[route], "stream": True, "ignore_eos": True, **fields}).encode()
        self.sock.sendall(f"POST /v1/{route} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)

    def read(self) -> int:
        """Returns how many tokens it has had."""
        with contextlib.suppress(BlockingIOError):
            data = self.sock.recv(100_000, socket.MSG_DONTWAIT)
            self.tokens += data.count(b"data: {")
            self.writes += data.count(b"\n\n\r\n")
        return self.tokens


class Rig:
    def __init__(self, server: Server, count: int) -> None:
        self._server, self._count, self._address = server, count, RouterAddress.parse(server.url)
        parent = psutil.Process(server.pid)
        self._processes = [parent, *parent.children()]

    async def __aenter__(self) -> "Rig":
        routers = [self._address._replace(front=front) for front in range(self._count)]
        identity = load_front_alone(MODEL, Options()).identity
        self._workers = [asyncio.create_task(StandIn(f"w{n}", routers, identity).run()) for n in range(WORKERS)]
        await self._until(lambda status: [one["routers"] for one in status["workers"]] == [self._count] * WORKERS)
        return self

    async def __aexit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.cancel()

    async def relay(self, route: str, streams: int, step_s: float, *, spares_one: bool = False) -> str:
        # Connections are dealt in turn.
        clients = [Client(self._address) for _ in range(streams)]
        askers = [client for n, client in enumerate(clients) if n % self._count or not spares_one]
        for client in askers:
            client.ask(route, max_tokens=999)
        await self._until(lambda _: all(map(Client.read, askers)))
        StandIn.step_s = step_s
        before, after = await self._readings(askers, WARM_UP_S), await self._readings(askers, MEASURED_S)
        took_s, tokens, writes, *cpu_s = (now - then for now, then in zip(after, before, strict=True))
        StandIn.step_s = CALM_STEP_S
        for client in clients:
            client.sock.close()
        await self._until(lambda status: not status["requests"])
        if spares_one:
            return f"one that has none of {tokens / took_s:,.0f} tokens/s: {min(cpu_s[1:]) / took_s:.1%} of a core"
        cost = f"{sum(cpu_s) / took_s:.0%} of a core, {sum(cpu_s) / tokens * 1e6:.1f} µs a token"
        offer = f"{route}, offered {streams / step_s:,.0f} tokens/s"
        return f"{offer}: relayed {tokens / took_s:,.0f} on {cost}, {tokens / writes:.1f} to a write"

    async def take_prompts(self) -> str:
        clients, cpu_s = [Client(self._address) for _ in range(STREAMS)], sum(self._cpu_s())
        for client in clients:
            client.ask("completions", prompt=prompts().fresh(2048), max_tokens=1)
        await self._until(lambda _: all(map(Client.read, clients)))
        return f"a request of 2,048 token ids: {(sum(self._cpu_s()) - cpu_s) / STREAMS * 1000:.2f} ms"

    async def _until(self, condition: Callable[[dict[str, Any]], bool]) -> None:
        while not condition((await asyncio.to_thread(self._server.http.get, "/status")).json()):  # noqa: ASYNC110
            await asyncio.sleep(0.2)

    def _cpu_s(self) -> list[float]:
        return [sum(process.cpu_times()[:2]) for process in self._processes]

    async def _readings(self, clients: list[Client], after_s: int) -> list[float]:
        for _ in range(after_s):
            await asyncio.sleep(1)
            tokens = sum(map(Client.read, clients))
        return [time.monotonic(), tokens, sum(client.writes for client in clients), *self._cpu_s()]


async def alone(server: Server) -> None:
    async with Rig(server, 1) as rig:
        for route in BODIES:
            for step_s in (0.1, 0.04, 0.025):
                print(await rig.relay(route, STREAMS, step_s))
        print(await rig.take_prompts())


async def beside_others(server: Server, count: int) -> None:
    """With the same streams for each, and then with the same in all."""
    async with Rig(server, count) as rig:
        for streams in (STREAMS // 4 * count, STREAMS // 2):
            print(f"{count} routers:", await rig.relay("completions", streams, 0.05))
        if count > 1:
            print(f"{count} routers:", await rig.relay("completions", STREAMS // 2, 0.05, spares_one=True))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["alone", "several"], help="alone, several, or by default both")
parts = parser.parse_args().parts
if "alone" in parts:
    with serve(command="router") as server:
        uvloop.run(alone(server))
for count in (1, 2, 4) if "several" in parts else ():
    with serve("--api-server-count", str(count), command="router") as server:
        uvloop.run(beside_others(server, count))

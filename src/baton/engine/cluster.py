"""An engine whose workers dial in, from any host and at any time."""

import asyncio
import dataclasses
import logging
import socket
from functools import partial
from typing import Any, Self

from baton.deploy.front import Front, load_front_alone
from baton.deploy.options import Options
from baton.engine.base import RouterEngine
from baton.models.hub import describe_model
from baton.protocol.control import Duty, Join, JoinReply, News, Role, ToWorker
from baton.transport.frames import Link, receive_frame, send_frame
from baton.transport.handshake import RefusedError, shake_hands
from baton.transport.joining import JOIN_DEADLINE_S
from baton.transport.sockets import is_loopback

HOW_TO_JOIN = "workers join with: baton worker MODEL --role ROLE --router URL"
_logger = logging.getLogger("baton")


class ClusterEngine(RouterEngine):
    """It reads the model's config and tokenizer, and no weights."""

    def __init__(
        self, model: str, options: Options, secret: bytes, model_name: str, front: Front | None = None
    ) -> None:
        front = front or load_front_alone(model, options)
        super().__init__(front, options, secret, model_name, describe_model(model, options.revision))
        self._secret = secret
        self._most_tokens, self._has_had_decoder = front.prompter.cache_tokens, False
        self._links: dict[str, Link] = {}
        self._joined = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    def describe(self) -> list[str]:
        return [HOW_TO_JOIN]

    def admit(self, sock: socket.socket) -> None:
        """Takes over a connection from what may be a worker."""
        self._tasks.spawn(self._answer(sock))

    def change_worker(self, worker: str, role: Role | None, draining: bool | None) -> dict[str, Any]:
        status = super().change_worker(worker, role, draining)
        self._fit_limit()
        return status

    def _worker_statuses(self) -> list[dict[str, Any]]:
        members = (self._router.members[worker] for worker in sorted(self._router.members))
        return [self._member_status(member) | {"page_tokens": member.hello.page_tokens} for member in members]

    async def _answer(self, sock: socket.socket) -> None:
        host = "?"
        with sock:
            try:
                host = "this host" if sock.family == socket.AF_UNIX else sock.getpeername()[0]
                await shake_hands(sock, self._secret, dialled=False)
                async with asyncio.timeout(JOIN_DEADLINE_S):
                    await send_frame(sock, self._incarnation)
                    join: Join = await receive_frame(sock, Join)
                reply, actions = self._router.answer(join)
                self._carry_out(actions)
                if reply.refusal:
                    await send_frame(sock, reply)
                    raise RefusedError(f"it has {join.model or 'an unnamed model'}; {reply.refusal}")
                await self._keep(join, socket.socket(fileno=sock.detach()), host)
            except RefusedError as error:
                _logger.warning("refused a worker at %s: %s", host, error)
            except OSError:
                pass

    async def _keep(self, join: Join, sock: socket.socket, host: str) -> None:
        worker = join.worker
        link = self._links[worker] = Link(News, partial(self._report, worker))
        link.send(JoinReply())
        self._join(join)
        self._fit_limit()
        self._joined.set()
        self._note_joined(join, host)
        try:
            await link.attach(sock)
            await link.closed.wait()
        finally:
            if self._links.get(worker) is link:
                self._leave(worker, f"{worker} died or was cut off")
                self._expel(worker, "its link broke")

    def _report(self, worker: str, report: News) -> None:
        super()._report(worker, report)
        if isinstance(report, Duty):
            self._fit_limit()

    def _tell(self, worker: str, message: ToWorker) -> None:
        self._links[worker].send(message)

    def _expel(self, worker: str, reason: str) -> None:
        self._links.pop(worker).close()
        self._fit_limit()
        self._note_left(worker, reason)

    def _note_joined(self, join: Join, host: str) -> None:
        _logger.info("%s joined from %s, for sequences of up to %d tokens", join.worker, host, join.hello.max_length)
        addresses = filter(None, (member.hello.peer.tcp_address for member in self._router.members.values()))
        if len({is_loopback(address[0]) for address in addresses}) > 1:
            _logger.warning("some workers listen on loopback, where the others cannot reach them; give --host")

    def _note_left(self, worker: str, reason: str) -> None:
        if not self.is_stopping:
            _logger.warning("%s left: %s", worker, reason)

    def _fit_limit(self) -> None:
        """Any worker that decodes must be able to take over any request. With none left, the last limit stands."""
        decoders = self._router.decoders
        has_decoder = any(member.role != "prefill" for member in decoders)
        self._has_had_decoder |= has_decoder
        # Prefill workers that stand in for a while must not shorten the replies.
        if decoders and (has_decoder or not self._has_had_decoder):
            lengths = (member.hello.max_length for member in decoders)
            self.prompter = dataclasses.replace(self.prompter, cache_tokens=min(self._most_tokens, *lengths))

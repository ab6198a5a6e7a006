"""Joins the receiver to the scheduler: fills reservations, or falls back to the next sender and then to this worker."""

import itertools
from collections.abc import Iterable

from baton.cache.holds import Pin
from baton.core.state import Unit
from baton.handoff.messages import Peer, Prefill, Send, ToReceiver
from baton.handoff.receiver import Arrived, Failed, Pull, Receiver, ReceiverEffect
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Sequence
from baton.worker.actions import Action, StartCopy, StopCopy, Warn
from baton.worker.config import WorkerConfig


class Imports:
    def __init__(self, name: str, config: WorkerConfig, scheduler: Scheduler, actions: list[Action]) -> None:
        self.receiver = Receiver(config.spec, config.patience)
        # By transfer. A pin outlives its transfer for as long as the copy cannot be stopped: that is the quarantine.
        self.pins: dict[str, Pin] = {}
        self.arrived = self.failed = self.copied_bytes = 0
        self._name = name
        self._config = config
        self._scheduler = scheduler
        self._actions = actions
        self._senders: dict[Sequence, list[Peer]] = {}
        self._transfer_of: dict[Sequence, str] = {}
        self._sequence_of: dict[str, Sequence] = {}
        self._tries = itertools.count()

    def offer(self, sequence: Sequence, senders: list[Peer]) -> None:
        """Lets the sequence be prefilled by the first of these that manages to."""
        if senders:
            self._senders[sequence], sequence.max_own_prefill = senders, self._config.max_local_prefill
        else:
            self._senders.pop(sequence, None)
            sequence.max_own_prefill = None

    def is_offered(self, sequence: Sequence) -> bool:
        return sequence in self._senders

    def begin(self, sequence: Sequence, missing: list[Unit], now: float) -> None:
        transfer = f"{sequence.id}/{self._name}/{next(self._tries)}"
        self._transfer_of[sequence], self._sequence_of[transfer] = transfer, sequence
        prefill = Prefill(transfer, list(sequence.tokens), self._config.fingerprint)
        self._carry_out(self.receiver.begin(self._senders[sequence][0], prefill, missing, now))

    def abandon(self, sequence: Sequence) -> None:
        """Ends the sequence's transfer, if it has one."""
        if transfer := self._transfer_of.get(sequence):
            self._close(transfer)
            self._carry_out(self.receiver.abandon(transfer))

    def receive(self, message: ToReceiver, now: float) -> None:
        self._carry_out(self.receiver.receive(message, now))

    def copy_done(self, transfer: str, error: str | None, now: float) -> None:
        pin = self.pins.pop(transfer)
        self._scheduler.cache.release(pin)
        if error is None:
            self.copied_bytes += sum(self._config.spec.unit_bytes[kind] for kind, _ in pin.units)
        self._carry_out(self.receiver.copied(transfer, error, now))

    def peer_lost(self, name: str) -> None:
        self._carry_out(self.receiver.peer_lost(name))

    def tick(self, now: float) -> None:
        self._carry_out(self.receiver.tick(now))

    def _carry_out(self, effects: Iterable[ReceiverEffect]) -> None:
        for effect in effects:
            match effect:
                case Send():
                    self._actions.append(effect)
                case Pull():
                    self._pull(effect)
                case Arrived(transfer, cached_tokens):
                    self.arrived += 1
                    sequence = self._close(transfer)
                    sequence.cached_tokens = cached_tokens
                    self._scheduler.fulfil(sequence)
                case Failed(transfer, reason):
                    self.failed += 1
                    sequence = self._close(transfer)
                    self._actions.append(Warn(f"request {sequence.id} will be prefilled elsewhere, because {reason}"))
                    self.offer(sequence, self._senders[sequence][1:])
                    self._scheduler.requeue(sequence)

    def _pull(self, pull: Pull) -> None:
        holding = self._sequence_of[pull.transfer].holding
        assert holding
        pin = self.pins[pull.transfer] = self._scheduler.cache.pin(pull.transfer, holding, pull.units)
        self._actions.append(StartCopy(pull.transfer, pull.sender, pull.units, [unit for _, unit in pin.units]))

    def _close(self, transfer: str) -> Sequence:
        if transfer in self.pins:
            self._actions.append(StopCopy(transfer))
        sequence = self._sequence_of.pop(transfer)
        del self._transfer_of[sequence]
        return sequence

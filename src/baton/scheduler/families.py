"""The choices of one prompt compute it once: one leads, and the others fork from its state before the last token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from baton.cache.cache import Cache
from baton.cache.holds import Holding
from baton.scheduler.sequence import Sequence


@dataclass(slots=True)
class _Family:
    # Until it has reached the fork. Meanwhile the followers stay out of the queue, so that they hold up nobody.
    leader: Sequence | None
    # Those not yet admitted, in order of arrival.
    followers: dict[Sequence, None] = field(default_factory=dict)
    snapshot: Holding | None = None


class Families:
    """A call that returns sequences sets them free to be queued."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._families: dict[str, _Family] = {}

    def join(self, sequence: Sequence) -> bool:
        """Returns whether it has to wait for its leader."""
        if not (name := sequence.request.family):
            return False
        if family := self._families.get(name):
            family.followers[sequence] = None
            return family.leader is not None
        self._families[name] = _Family(sequence)
        sequence.fork_at = len(sequence.tokens) - 1
        return False

    def origin(self, sequence: Sequence) -> Holding | None:
        """The snapshot that it can start from."""
        family = self._families.get(sequence.request.family)
        return family.snapshot if family and sequence in family.followers else None

    def fork(self, leader: Sequence, *, hold: bool) -> list[Sequence]:
        """The leader has reached the fork. Without `hold`, the followers make their own way."""
        assert leader.holding
        family = self._families[leader.request.family]
        family.leader = leader.fork_at = None
        if hold and family.followers:
            family.snapshot = self._cache.snapshot(leader.holding)
        else:
            self._disband(leader.request.family)
        return list(family.followers)

    def leave(self, sequence: Sequence) -> list[Sequence]:
        """It has ended, or was admitted as a follower."""
        if (family := self._families.get(sequence.request.family)) is None:
            return []
        family.followers.pop(sequence, None)
        if family.leader is sequence:
            family.leader = heir = next(iter(family.followers), None)
            if heir:
                del family.followers[heir]
                heir.fork_at = sequence.fork_at
                return [heir]
        if not family.leader and not family.followers:
            self._disband(sequence.request.family)
        return []

    def drop_snapshots(self) -> bool:
        """For when room is short. Returns whether there were any."""
        holders = [name for name, family in self._families.items() if family.snapshot]
        for name in holders:
            self._disband(name)
        return bool(holders)

    def holdings(self) -> Iterator[Holding]:
        return (family.snapshot for family in self._families.values() if family.snapshot)

    def _disband(self, name: str) -> None:
        if snapshot := self._families.pop(name).snapshot:
            self._cache.release(snapshot)

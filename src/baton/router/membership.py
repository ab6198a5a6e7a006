"""Who may join, what each member's duty is, and who has fallen silent."""

from collections import OrderedDict

from msgspec.structs import replace

from baton.core.keys import Key
from baton.protocol.control import Duty, Hello, Join, JoinReply, Pause, Ping, Senders
from baton.protocol.messages import Fingerprint, mismatch
from baton.router.actions import RouterAction, Tell
from baton.router.editions import Editions
from baton.router.records import Member
from baton.router.stored import StoredKeys, Stores, note_stored

# In a fleet that scales, names come and go without end.
_REMEMBERED_DUTIES = 16_384


class Membership:
    def __init__(self, identity: Fingerprint, model: str) -> None:
        """`identity` is the part of a worker's fingerprint that the router knows from its own copy of `model`."""
        self.members: dict[str, Member] = {}
        self.editions = Editions(self.members)
        # What an operator has asked for outlasts a worker's restart.
        self._ordered: OrderedDict[str, Duty] = OrderedDict()
        self._identity, self._model = identity, model
        self._fingerprint: Fingerprint = {}
        self._stores = Stores()

    def objection(self, hello: Hello, *, has_requests: bool) -> str | None:
        """Other weights may come in once no worker and no request is left that they would disagree with."""
        if not (self._fingerprint and (self.members or has_requests or self.editions.change)):
            return None
        both_are_first = self._fingerprint.get("weights") and not hello.edition.weights.path
        may_differ = not both_are_first or self.editions.would_replace_weights(hello.edition)
        passed_over = {"weights": ""} if may_differ else {}
        return mismatch(self._fingerprint | passed_over, hello.fingerprint | passed_over)

    def judge(self, join: Join, *, has_requests: bool) -> JoinReply:
        theirs = join.hello.fingerprint
        if differing := [name for name, ours in self._identity.items() if theirs.get(name) != ours]:
            advice = "give both the same model, with the same version of Baton"
            return JoinReply(f"the router's model, {self._model}, has another {' and '.join(differing)}; {advice}")
        if problem := self.objection(join.hello, has_requests=has_requests):
            return JoinReply(f"{problem}; the router's model is {self._model}")
        if (namesake := self.members.get(join.worker)) and namesake.incarnation != join.incarnation:
            return JoinReply(f"another worker is called {join.worker}", may_retry=True)
        return JoinReply()

    def add(self, join: Join) -> list[RouterAction]:
        worker, hello, keys = join.worker, replace(join.hello, cached_keys=[]), set(join.hello.cached_keys)
        # Only the weights that workers were started with are compared. Later ones may be ahead of this router's.
        kept = {"weights": self._fingerprint.get("weights", "")} if hello.edition.weights.path else {}
        self._fingerprint = hello.fingerprint | kept
        actions = self.editions.welcome(hello.edition)
        member = self.members[worker] = Member(worker, join.incarnation, join.duty, hello, hello.status, keys)
        member.edition = member.asked = hello.edition
        self.note_stored(member, [])
        return [*actions, self.note_duty(member, join.duty)]

    def note_stored(self, member: Member, keys: list[Key]) -> None:
        """Call when its status has changed."""
        if (store := member.status.store) and store.folder:
            known = self._stores.of(store.folder, store.scope, len(self.members))
            note_stored(known, keys, member.hello.stored_capacity)
            member.stored_keys = StoredKeys() if store.state == "stalled" else known

    def duty_of(self, worker: str, at_start: Duty) -> Duty:
        return at_start.merged(self._ordered.get(worker, at_start))

    def note_duty(self, member: Member, duty: Duty) -> Tell:
        """With an order from this router's operator, or from another's."""
        member.duty = self.duty_of(member.id, member.duty.merged(duty))
        if member.duty.role_stamp or member.duty.draining_stamp:
            self._ordered[member.id] = member.duty
            self._ordered.move_to_end(member.id)
            if len(self._ordered) > _REMEMBERED_DUTIES:
                self._ordered.popitem(last=False)
        return Tell(member.id, member.duty)

    def announce_pause(self, pause: Pause) -> list[RouterAction]:
        unaware = [member for member in self.members.values() if member.told_pause != pause]
        for member in unaware:
            member.told_pause = pause
        return [Tell(member.id, pause) for member in unaware]

    def remove_silent(self, most_pings: int) -> list[Member]:
        silent = [member.id for member in self.members.values() if member.unanswered_pings >= most_pings]
        return [self.members.pop(worker) for worker in silent]

    def ping(self) -> list[RouterAction]:
        for member in self.members.values():
            member.unanswered_pings += 1
        return [Tell(worker, Ping()) for worker in self.members]

    def announce_senders(self) -> list[RouterAction]:
        members = self.members.values()
        serving = [one for one in members if one.edition == self.editions.current and not one.draining]
        senders = {one.id: one.as_sender for one in serving if one.role == "prefill"}
        return [Tell(member.id, Senders({} if member.role == "prefill" else senders)) for member in members]

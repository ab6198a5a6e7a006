"""A worker changes its edition only when all its routers agree, so that no router's reply mixes two.

Each router declares the edition that it serves. One that declares a lower one than another is told so, and follows.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from baton.protocol.control import Adopt, Adopted, Declare, Stage, Staged, Unstage
from baton.protocol.editions import Edition
from baton.worker.lines import LiaisonAction, TellProcess, TellRouter, Tenant


class Accord:
    """It lasts as long as one process does."""

    def __init__(self, tenants: Mapping[str, Tenant], edition: Edition) -> None:
        self._tenants, self._edition = tenants, edition
        # A router that joined now would take the process for what it no longer is.
        self.is_adopting = False

    @property
    def is_waiting(self) -> bool:
        return any(tenant.vote for tenant in self._tenants.values())

    def in_the_way(self) -> list[Tenant]:
        """A router may come with replies on an edition that it cannot leave until they end, and that they cannot end
        without. Those that ask for a later one must then step out, so that the process can take that one first.
        """
        votes = {tenant: tenant.vote for tenant in self._tenants.values() if tenant.vote}
        if not votes or len(votes) < len(self._tenants):
            return []
        laggard = min(votes, key=lambda tenant: votes[tenant].rank)
        return [] if laggard.was_served else [tenant for tenant in votes if votes[tenant] != votes[laggard]]

    def evict(self, tenant: Tenant) -> list[LiaisonAction]:
        return [TellProcess(Unstage(tenant.address)), *self._count_votes()]

    def from_router(self, tenant: Tenant, message: Declare | Stage | Adopt) -> list[LiaisonAction]:
        if isinstance(message, Stage):
            # What it had agreed to is no longer kept ready.
            tenant.vote, tenant.stage, tenant.has_failed = None, replace(message, holder=tenant.address), False
            return [TellProcess(tenant.stage)]
        if isinstance(message, Adopt):
            tenant.vote = message.edition
            return self._count_votes()
        tenant.declared = message.edition
        tenant.was_served |= message.edition == self._edition
        highest = max((one.declared for one in self._tenants.values() if one.declared), key=lambda one: one.rank)
        outdone = [
            one for one in self._tenants.values() if one.declared and highest not in (one.declared, one.outdone_by)
        ]
        for one in outdone:
            one.outdone_by = highest
        return [TellRouter(one.address, Declare(highest)) for one in outdone]

    def from_process(self, message: Staged | Adopted) -> list[LiaisonAction]:
        if isinstance(message, Staged):
            return self._note_staged(message)
        self._edition, self.is_adopting = message.edition, False
        for tenant in self._tenants.values():
            tenant.was_served |= tenant.declared == message.edition
            tenant.vote = None if tenant.vote == message.edition else tenant.vote
        return [*(TellRouter(address, message) for address in self._tenants), *self._count_votes()]

    def _note_staged(self, staged: Staged) -> list[LiaisonAction]:
        if (holder := self._tenants.get(staged.holder)) is None:
            return []
        holder.has_failed, actions = bool(staged.error), list[LiaisonAction]([TellRouter(holder.address, staged)])
        for tenant in self._tenants.values() if not staged.error else ():
            # It can be read after all. A router that still took it for unreadable would never agree to it.
            if tenant.has_failed and tenant.stage and tenant.stage.edition == staged.edition:
                tenant.has_failed = False
                actions.append(TellProcess(tenant.stage))
        return actions

    def _count_votes(self) -> list[LiaisonAction]:
        if self.is_adopting:
            return []
        actions: list[LiaisonAction] = []
        for tenant in self._tenants.values():
            if tenant.vote == self._edition:
                tenant.vote = None
                actions.append(TellRouter(tenant.address, Adopted(self._edition)))
        votes = [tenant.vote for tenant in self._tenants.values()]
        if votes and votes[0] and all(vote == votes[0] for vote in votes):
            self.is_adopting = True
            actions.append(TellProcess(Adopt(votes[0])))
        return actions

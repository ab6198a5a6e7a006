"""Lets several routers share one worker. A request belongs to the router that sent it, and no other hears of it."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from baton.protocol.control import (
    TOKENS_TO_CLEAR,
    Cancel,
    Others,
    Output,
    Ping,
    Report,
    SenderInfo,
    Senders,
    Submit,
    WorkerStatus,
)
from baton.protocol.sharing import SharedFields
from baton.worker.lines import LiaisonAction, SetTimer, TellProcess, TellRouter, Tenant

# A router with no token in a step hears of it only this often, so that others' traffic costs it next to nothing.
DIGEST_TIMER, _DIGEST_S = "digest", 0.05


class Switchboard:
    """It lasts as long as one process does."""

    def __init__(self, tenants: Mapping[str, Tenant], status: WorkerStatus) -> None:
        self._tenants, self.status = tenants, status
        self._owners: dict[str, Tenant] = {}
        self._senders: dict[str, SenderInfo] = {}
        # As the process remembers them.
        self._shared: SharedFields | None = None
        # The attempt that runs alone, and how many more tokens clear it.
        self._suspect, self._tokens_to_clear = "", 0
        # Its submit waits until other routers' attempts are out of every step, or it could be blamed for their fault.
        self._held: Submit | None = None
        self._displaced: set[str] = set()
        self._has_timer = False

    def note_others(self) -> list[LiaisonAction]:
        """For when a router has come, or has begun or ceased to stand still."""
        return self._mark_behind(self._tenants.values()) if len(self._tenants) > 1 else []

    def evict(self, tenant: Tenant) -> list[LiaisonAction]:
        """Its link has ended, and it is no longer among the tenants."""
        if self._held and self._held.attempt in tenant.attempts:
            self._held = self._shared = None
        cancels = [self._drop(attempt) for attempt in list(tenant.attempts)]
        released = [] if self._displaced else self._release()
        return [*cancels, *released, *self._set_senders({}), *self._mark_behind(self._tenants.values())]

    def from_router(self, tenant: Tenant, message: Submit | Cancel | Senders | Ping) -> list[LiaisonAction]:
        if isinstance(message, Submit):
            return self._submit(tenant, message)
        if isinstance(message, Senders):
            # Of two incarnations of one sender, the news of a change is the later.
            news = {name: one for name, one in message.senders.items() if tenant.senders.get(name) != one}
            tenant.senders = message.senders
            return self._set_senders(news)
        tenant.awaits_pong |= isinstance(message, Ping)
        cancels_suspect = isinstance(message, Cancel) and message.attempt == self._suspect
        return [*(self._release() if cancels_suspect else ()), TellProcess(message)]

    def from_process(self, report: Report) -> list[LiaisonAction]:
        self.status, outputs, was_reserved = report.status, defaultdict[Tenant, list[Output]](list), bool(self._suspect)
        for output in report.outputs:
            if owner := self._owners.get(output.attempt):
                has_made_way = output.finish == "cancelled" and output.attempt in self._displaced
                outputs[owner].append(Output(output.attempt, is_returned=True) if has_made_way else output)
                self._note(owner, output)
        # A lone router's view never lags, and none waits longer than it must for a worker that was reserved.
        tells_all, actions = len(self._tenants) == 1 or (was_reserved and not self._suspect), list[LiaisonAction]()
        for tenant in self._tenants.values():
            tenant.cached_keys |= report.cached_keys
            tenant.stored_keys += report.stored_keys
            if tenant in outputs or tenant.awaits_pong or tells_all:
                tenant.awaits_pong = False
                actions.append(self._report(tenant, outputs[tenant], is_fresh=True))
            else:
                actions += self._mark_behind([tenant])
        return actions if self._displaced else actions + self._release()

    def send_digests(self) -> list[LiaisonAction]:
        self._has_timer = False
        return [self._report(tenant, []) for tenant in self._tenants.values() if tenant.is_behind]

    def possible_culprits(self) -> Collection[Tenant]:
        """Those whose requests may have killed the process."""
        tenants = [one for one in self._tenants.values() if not (self._held and self._held.attempt in one.attempts)]
        running = [tenant for tenant in tenants if any(tenant.attempts.values())]
        return running or [tenant for tenant in tenants if tenant.attempts] or tenants

    def _submit(self, tenant: Tenant, submit: Submit) -> list[LiaisonAction]:
        if not submit.shares_fields:
            tenant.shared = SharedFields.of(submit.request)
        if self._is_reserved_against(tenant):
            return [self._report(tenant, [Output(submit.attempt, is_returned=True)])]
        if submit.shares_fields and self._shared is not tenant.shared:
            submit = replace(submit, request=tenant.shared.put_into(submit.request), shares_fields=False)
        self._shared, self._owners[submit.attempt], tenant.attempts[submit.attempt] = tenant.shared, tenant, False
        self._suspect, self._tokens_to_clear = submit.attempt if submit.alone else "", TOKENS_TO_CLEAR
        earlier = self._release()
        # Its own router has made way for it, but could not speak for the others.
        others = [attempt for attempt, owner in self._owners.items() if owner is not tenant] if submit.alone else []
        if not others:
            return [*earlier, TellProcess(submit)]
        self._held, self._displaced = submit, self._displaced.union(others)
        return [*earlier, *(TellProcess(Cancel(attempt, awaits_step=True)) for attempt in others)]

    def _release(self) -> list[LiaisonAction]:
        held, self._held = self._held, None
        return [TellProcess(held)] if held else []

    def _note(self, owner: Tenant, output: Output) -> None:
        owner.attempts[output.attempt] = True
        if output.attempt == self._suspect:
            self._tokens_to_clear -= len(output.tokens)
            self._suspect = self._suspect if self._tokens_to_clear > 0 else ""
        if output.finish:
            self._drop(output.attempt)

    def _drop(self, attempt: str) -> TellProcess:
        del self._owners.pop(attempt).attempts[attempt]
        self._displaced.discard(attempt)
        self._suspect = "" if attempt == self._suspect else self._suspect
        return TellProcess(Cancel(attempt))

    def _is_reserved_against(self, tenant: Tenant) -> bool:
        return bool(self._suspect) and self._suspect not in tenant.attempts

    def _set_senders(self, news: dict[str, SenderInfo]) -> list[LiaisonAction]:
        """A sender stays while any router lists it."""
        listed = [pair for tenant in self._tenants.values() for pair in tenant.senders.items()]
        kept = {name: one for name, one in self._senders.items() if (name, one) in listed}
        self._senders = dict(listed) | kept | news
        return [TellProcess(Senders(self._senders))]

    def _mark_behind(self, tenants: Collection[Tenant]) -> list[LiaisonAction]:
        for tenant in tenants:
            tenant.is_behind = True
        if self._has_timer or not tenants:
            return []
        self._has_timer = True
        return [SetTimer(DIGEST_TIMER, _DIGEST_S)]

    def _report(self, tenant: Tenant, outputs: list[Output], *, is_fresh: bool = False) -> TellRouter:
        requests = len(self._owners) - len(tenant.attempts)
        still_in = min((other.still_in for other in self._tenants.values() if other is not tenant), default=0)
        others = Others(len(self._tenants) - 1, requests, self._is_reserved_against(tenant), still_in)
        report = Report(outputs, self.status, tenant.cached_keys, tenant.stored_keys, others, is_fresh)
        tenant.is_behind, tenant.cached_keys, tenant.stored_keys = False, {}, []
        return TellRouter(tenant.address, report)

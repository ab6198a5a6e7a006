"""What a seed decides in advance: the cluster, the traffic and the faults."""

from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from baton.core.experts import Sparsity
from baton.core.request import Request, Sampling, Shaping
from baton.core.state import Kind, StateSpec
from baton.protocol.control import Role
from baton.protocol.editions import Edition, Source
from baton.protocol.store import disk_bytes
from baton.router.demand import StaffedRole
from baton.router.scaling import Bounds, Limits
from baton.sim.disk import DiskFault
from baton.sim.model import FIRST_WEIGHTS, VOCAB_SIZE, lone_run
from baton.worker.config import StoreConfig, WorkerConfig

# Tokens outside the vocabulary, which kill the worker that computes them or make its step raise.
KILLS_WORKER, FAILS_STEP = VOCAB_SIZE, VOCAB_SIZE + 1
MAX_LENGTH = 72
FINGERPRINT = {"config": "hashes"}
FIRST_EDITION = Edition(0, Source("", FIRST_WEIGHTS), {"a": Source("a", "a")})
# Traffic begins when the workers have joined, unless a fault gets in their way.
_JOINING_S = 0.7
_KINDS: list[list[Kind]] = [
    ["full"],
    ["window"],
    ["state"],
    ["full", "window"],
    ["full", "state"],
    ["full", "window", "state"],
]

_WorkerFault = Literal["crash", "leave", "freeze", "cut_from_router", "cut_from_peers", "break_link"]
_MembershipFault = Literal["change_role", "drain", "lose_router", "kill_router", "replace_host", "stranger"]
_Partition = Literal["cut_from_routers", "cut_off_router"]
FaultKind = Literal[_WorkerFault, _MembershipFault, _Partition]


class Fault(NamedTuple):
    at_s: float
    kind: FaultKind
    worker: str
    duration_s: float
    router: int = 0


class Mishap(NamedTuple):
    """A fault of a disk."""

    at_s: float
    kind: DiskFault
    folder: str
    duration_s: float


OrderKind = Literal["update_weights", "load_adapter", "unload_adapter", "reset_cache", "abort", "wait", "keep"]


class Order(NamedTuple):
    """What a trainer asks for. The last three kinds are pauses."""

    at_s: float
    kind: OrderKind
    # Also the digest of what is there. No host can read one that begins with "bad", and w0 none with "patchy".
    # The others may fail on that too, unless they have it already.
    path: str
    adapter: str
    pause_s: float
    router: int = 0


class Arrival(NamedTuple):
    at_s: float
    request: Request
    cancel_after_s: float | None = None
    router: int = 0

    @property
    def poisonous(self) -> bool:
        return max(self.request.tokens) >= VOCAB_SIZE


@dataclass
class Scenario:
    spec: StateSpec
    workers: dict[str, tuple[Role, WorkerConfig]]
    arrivals: list[Arrival]
    faults: list[Fault] = field(default_factory=list)
    orders: list[Order] = field(default_factory=list)
    mishaps: list[Mishap] = field(default_factory=list)
    routers: int = 1
    # Whether a second address leads to the first router.
    has_alias: bool = False
    moves_roles: bool = False
    scaling: Limits | None = None
    step_s: float = 0.01
    disk_s: float = 0.001
    latency_s: float = 0.001
    # The chances that a message between workers is lost, or repeated, and that a copy cannot be stopped.
    loss: float = 0.0
    repeats: float = 0.0
    unstoppable_copies: float = 0.0

    @property
    def keeps_its_links(self) -> bool:
        return not (self.faults or any(arrival.poisonous for arrival in self.arrivals))

    @property
    def calm(self) -> bool:
        """Nothing goes wrong but that clients hang up and disks fail."""
        troubles = self.faults, self.orders, self.loss, self.unstoppable_copies
        return not (any(troubles) or any(arrival.poisonous for arrival in self.arrivals))


def random_scenario(random: Random, *, has_staffing: bool = False) -> Scenario:
    kinds = random.choice(_KINDS)
    window_tokens = random.choice([1, 2, 5, 8, 9, 16]) if "window" in kinds else 0
    spec = StateSpec(random.choice([1, 2, 4, 4, 8]), dict.fromkeys(kinds, 1), window_tokens)
    others: list[Role] = ["prefill", "prefill", "decode"]
    roles: list[Role] = [random.choice(["decode", "both"]), *random.choices(others, k=3)]
    workers = {f"w{i}": (role, _worker(random, spec)) for i, role in enumerate(roles[: random.choice([1, 2, 2, 3, 4])])}
    limit = min(config.max_length for role, config in workers.values() if role != "prefill")
    span_s = random.choice([0.05, 1.0, 8.0])
    scenario = Scenario(spec, workers, _traffic(random, spec, limit, span_s))
    scenario.step_s, scenario.latency_s = random.choice([0.004, 0.03, 0.15]), random.choice([0.001, 0.01, 0.05])
    scenario.repeats = random.choice([0, 0.2])
    if random.random() < 0.65:
        scenario.loss, scenario.unstoppable_copies = random.choice([0, 0.02, 0.25]), random.choice([0, 0.5])
        for _ in range(random.randint(0, 8)):
            kind, worker = random.choice(get_args(FaultKind)), random.choice(list(workers))
            scenario.faults.append(Fault(random.uniform(0, span_s + 3), kind, worker, random.choice([0.3, 3, 12])))
        if random.random() < 0.15:
            tokens = random.choice(scenario.arrivals).request.tokens
            tokens[random.randrange(len(tokens))] = random.choice([KILLS_WORKER, FAILS_STEP])
    if random.random() < 0.3:
        _add_trainer(random, scenario, span_s)
    if random.random() < 0.3:
        _add_stores(random, scenario, span_s)
    if random.random() < 0.5:
        _add_routers(random, scenario)
    if has_staffing:
        _add_staffing(random, scenario)
    return scenario


def _add_staffing(random: Random, scenario: Scenario) -> None:
    """Steps are slow, so that a few requests keep the workers busy for long enough."""
    scenario.step_s, scenario.moves_roles = 0.15, True
    if scenario.routers == 1:
        roles = [role for role, _ in scenario.workers.values()]
        prefill, decode = roles.count("prefill"), len(roles) - roles.count("prefill")
        bounds: dict[StaffedRole, Bounds] = {
            "prefill": Bounds(prefill, prefill + random.choice([0, 2])),
            "decode": Bounds(decode, decode + random.choice([1, 2])),
        }
        scenario.moves_roles = random.random() < 0.5
        scenario.scaling = Limits(bounds, random.choice([1, 5]), scenario.moves_roles)
        # Any of them may be the one that is left.
        _, first = scenario.workers["w0"]
        for worker, (role, config) in scenario.workers.items():
            scenario.workers[worker] = role, config if config.max_length >= first.max_length else first
        scenario.faults = [one for one in scenario.faults if one.kind not in ("kill_router", "replace_host")]
    scenario.faults = [one._replace(at_s=one.at_s * random.choice([1, 4])) for one in scenario.faults]
    if scenario.moves_roles and scenario.faults:
        # Under running streams, which then move. Few of the routers' own moves come so early.
        for arrival in random.choices(scenario.arrivals, k=6):
            at_s, worker = arrival.at_s + random.uniform(0.3, 3), random.choice(list(scenario.workers))
            scenario.faults.append(Fault(at_s, "change_role", worker, 0, random.randrange(scenario.routers)))


def _add_routers(random: Random, scenario: Scenario) -> None:
    scenario.routers, scenario.has_alias = random.choice([2, 2, 3]), random.random() < 0.2
    # The choices of one prompt come together.
    chosen = {arrival.at_s: random.randrange(scenario.routers) for arrival in scenario.arrivals}
    scenario.arrivals = [arrival._replace(router=chosen[arrival.at_s]) for arrival in scenario.arrivals]
    scenario.faults = [fault._replace(router=random.randrange(scenario.routers)) for fault in scenario.faults]
    scenario.orders = [order._replace(router=random.randrange(scenario.routers)) for order in scenario.orders]


def _add_stores(random: Random, scenario: Scenario, span_s: float) -> None:
    """Some prompts come again, and some workers restart before they do."""
    limit_bytes, is_shared = random.choice([3, 20, 1000, 1000]) * disk_bytes(1), random.random() < 0.6
    for worker, (role, config) in scenario.workers.items():
        if config.prefix_caching and random.random() < 0.9:
            sizes = {"batch_bytes": random.choice([1, 3, 64]), "pending_bytes": random.choice([2, 1000])}
            store = StoreConfig("shared" if is_shared else worker, limit_bytes, **sizes)
            scenario.workers[worker] = role, replace(config, store=store)
            if scenario.faults and random.random() < 0.5:
                at_s = _JOINING_S + random.uniform(0.5, 1.2) * span_s
                scenario.faults.append(Fault(at_s, random.choice(["crash", "leave"]), worker, 0))
    later_s = span_s + random.choice([0.5, 4])
    chosen = {one.at_s for one in random.choices(scenario.arrivals, k=4) if not one.poisonous}
    for one in [one for one in scenario.arrivals if one.at_s in chosen and not one.poisonous]:
        request = replace(one.request, family=one.request.family and f"{one.request.family} again")
        scenario.arrivals.append(one._replace(at_s=one.at_s + later_s, request=request))
    scenario.disk_s = random.choice([0.001, 0.02, 0.2])
    for _ in range(random.choice([0, 1, 4])):
        at_s, folder = random.uniform(0, later_s + span_s + 1), "shared" if is_shared else "w0"
        scenario.mishaps.append(Mishap(at_s, random.choice(get_args(DiskFault)), folder, random.choice([0.3, 8, 40])))


def _add_trainer(random: Random, scenario: Scenario, span_s: float) -> None:
    kinds: list[OrderKind] = [*get_args(OrderKind), "update_weights", "update_weights", "load_adapter"]
    for index in range(random.randint(1, 6)):
        kind = random.choice(kinds)
        path, pause_s = f"{random.choice(['good'] * 6 + ['bad', 'patchy'])}{index}", random.choice([0.02, 0.3, 3])
        at_s = _JOINING_S + random.uniform(0, span_s + 0.5)
        scenario.orders.append(Order(at_s, kind, path, random.choice("ab"), pause_s))
    adapters = {arrival.at_s: random.choice(["", "", "a", "a", "b"]) for arrival in scenario.arrivals}
    scenario.arrivals = [
        one._replace(request=replace(one.request, adapter=adapters[one.at_s])) for one in scenario.arrivals
    ]


def _worker(random: Random, spec: StateSpec) -> WorkerConfig:
    sizes: dict[Kind, int] = {
        "full": spec.pages_for(random.choice([12, 30, 40, 80, 400])),
        "window": spec.window_span_pages + random.choice([0, 1, 6, 100]),
        "state": random.choice([1, 2, 3, 16]),
    }
    if random.random() < 0.1:
        sizes["window"] = spec.pages_for(8)
    sizes = {kind: sizes[kind] for kind in spec.unit_bytes}
    return WorkerConfig(
        spec,
        FINGERPRINT,
        sizes,
        max_length=spec.capacity_tokens(sizes, MAX_LENGTH),
        max_sequences=random.choice([1, 2, 4, 16]),
        step_tokens=random.choice([1, 3, 8, 64]),
        max_local_prefill=random.choice([0, 0, 6]),
        lease_s=random.choice([2.0, 10.0]),
        prefix_caching=random.random() < 0.85,
        deferred_cancel=random.random() < 0.1,
        target_step_s=random.choice([0.01, 0.25]),
        tokens_per_doubling=random.choice([10, 1000]),
        sparsity=random.choice([Sparsity(), Sparsity(1 / 16, 10)]),
        speculative_tokens=random.choice([0, 1, 5]),
    ).with_edition(FIRST_EDITION)


def _traffic(random: Random, spec: StateSpec, limit: int, span_s: float) -> list[Arrival]:
    arrivals: list[Arrival] = []
    texts: list[list[int]] = [[]]
    cancel_chance = random.choice([0, 0.3, 0.8])
    for at_s in sorted(_JOINING_S + random.uniform(0, span_s) for _ in range(random.randint(1, 14))):
        # Prompts repeat, branch from and continue earlier prompts and their answers.
        earlier = random.choice(texts)
        prefix = earlier[: random.choice([len(earlier), random.randint(0, len(earlier))])]
        fresh = random.choices(range(VOCAB_SIZE), k=random.choice([0, 1, 5, 30]) or int(not prefix))
        prompt = (prefix + fresh)[: limit - 1]
        scored = len(prompt) > 1 and random.random() < 0.1
        max_length = min(limit, len(prompt) + random.choice([0 if scored else 1, 2, 8, 24]))
        stops = frozenset([2] if random.random() < 0.3 else [])
        shaping = Shaping(len(prompt), grammar="any") if random.random() < 0.1 else None
        choices = 1 if scored else random.choice([1, 1, 1, 1, 1, 2, 4])
        family = f"f{len(arrivals)}" if choices > 1 else ""
        for choice in range(choices):
            sampling = Sampling(seed=random.randrange(2) + 2 * choice, shaping=shaping)
            report_from, task_tokens = 1 if scored else len(prompt), len(prompt) * (len(arrivals) % 4) // 3
            request = Request(prompt, report_from, max_length, sampling, stops, family=family, task_tokens=task_tokens)
            texts.append(prompt[: request.report_from] + [token.id for token in lone_run(spec, request)])
            patience_s = random.uniform(0, random.choice([0.05, 0.5, 3]))
            arrivals.append(Arrival(at_s, request, patience_s if random.random() < cancel_chance else None))
    return arrivals

"""`/metrics`. A name that begins with `vllm:` means what it means there, so gateways and dashboards carry over."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.protocol.control import Phase
from baton.router.records import Member
from baton.router.router import Router
from baton.telemetry.tally import Series, Tally

# By the field of `Counters`.
_WORKER_COUNTERS = {
    "preemptions": ("vllm:num_preemptions", "Sequences that lost their state and were computed again."),
    "drafted_tokens": ("vllm:spec_decode_num_draft_tokens", "Tokens that speculation guessed."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Guesses that were right."),
    "prefill_tokens": ("baton:prefill_tokens", "Prompt or recomputed tokens that ran through the model."),
    "handoffs_in": ("baton:handoffs_in", "Imports that were confirmed."),
    "handoffs_out": ("baton:handoffs_out", "Exports that were confirmed."),
    "handoffs_failed": ("baton:handoffs_failed", "Imports that failed over."),
    "handoff_bytes": ("baton:handoff_bytes", "Bytes of state pulled from other workers."),
    "leases_expired": ("baton:leases_expired", "Exports that were freed because their receiver fell silent."),
}
# By the field of `StoreStatus`.
_STORE_METRICS = {
    "used_bytes": (GaugeMetricFamily, "In the stored cache's folder, when this worker last wrote to it."),
    "limit_bytes": (GaugeMetricFamily, "The most that the stored cache may hold."),
    "pending_bytes": (GaugeMetricFamily, "Copied, and waiting for the disk."),
    "read_bytes": (CounterMetricFamily, "Loaded from the stored cache."),
    "written_bytes": (CounterMetricFamily, "Added to the stored cache."),
    "evictions": (CounterMetricFamily, "Entries that this worker removed to make room."),
    "errors": (CounterMetricFamily, "Tasks that met a damaged entry, failed or missed their deadline."),
}


class Totals(NamedTuple):
    """All that is added up over a server's fronts. Any other series is the same at each."""

    tally: Tally
    running: int
    waiting: int


class Metrics:
    def __init__(self, model: str, router: Router) -> None:
        self._model, self._router = model, router
        self.series = series = Series(model)
        counter, seconds = series.counter, series.seconds
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens of requests that began.")
        self.output_tokens = counter("vllm:generation_tokens", "Tokens that were generated.")
        self.looked_up = counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self.cached_tokens = counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.")
        reasons = "stop", "length", "abort", "error"
        self.endings = series.counters("vllm:request_success", "Requests that ended.", "finished_reason", reasons)
        text = "Requests whose client hung up, by where they were."
        self.cancellations = series.counters("baton:cancellations", text, "phase", get_args(Phase))
        self.first_token_s = seconds("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.gap_s = seconds("vllm:inter_token_latency_seconds", "Between two pieces of a reply.")
        self.total_s = seconds("vllm:e2e_request_latency_seconds", "From arrival to the end.")
        self.phase_s: dict[Phase, Callable[[float], None]] = {
            "queued": seconds("vllm:request_queue_time_seconds", "A request's time in the queue."),
            "prefill": seconds("vllm:request_prefill_time_seconds", "A request's time in prefill."),
            "transfer": seconds("baton:handoff_seconds", "From the end of a remote prefill until its confirmation."),
            "decode": seconds("vllm:request_decode_time_seconds", "A request's time in decode."),
        }

    def render(self, totals: Totals | None = None) -> bytes:
        """By default, with this router's own."""
        waiting = self._router.waiting_count
        totals = totals or Totals(self.series.tally, len(self._router.jobs) - waiting, waiting)
        return generate_latest(_Scrape(self._model, self._router, self.series, totals))


class _Scrape(Collector):
    """From the workers' last reports, so it never waits for one."""

    def __init__(self, model: str, router: Router, series: Series, totals: Totals) -> None:
        self._model, self._router, self._series, self._totals = model, router, series, totals

    def collect(self) -> Iterator[Metric]:
        members = self._router.members.values()
        yield from self._series.families(self._totals.tally)
        yield self._gauge("vllm:num_requests_running", "Requests that hold state.", self._totals.running)
        yield self._gauge("vllm:num_requests_waiting", "Requests in a queue.", self._totals.waiting)
        yield self._gauge("vllm:kv_cache_usage_perc", "The held share of the fullest kind of pool.", _usage(members))
        needed = GaugeMetricFamily("baton:workers_needed", "For the recent traffic.", labels=["model_name", "role"])
        for role, count in self._router.demand.workers_needed.items():
            needed.add_metric([self._model, role], count)
        yield needed
        if members:
            yield self._cache_config(_decoders(members))
        labels = ["model_name", "worker"]
        for field, (name, text) in _WORKER_COUNTERS.items():
            counter = CounterMetricFamily(name, text, labels=labels)
            for member in members:
                counter.add_metric([self._model, member.id], getattr(member.status.counters, field))
            yield counter
        ready = GaugeMetricFamily("baton:worker_ready", "1 if it is making progress.", labels=[*labels, "role"])
        leases = GaugeMetricFamily("baton:leases", "Exports that are held for a receiver.", labels=labels)
        units = GaugeMetricFamily("baton:pool_units", "Pages or slots.", labels=[*labels, "kind", "state"])
        for member in members:
            ready.add_metric([self._model, member.id, member.role], member.responsive)
            leases.add_metric([self._model, member.id], member.status.leases)
            for kind, pool in member.status.pools.items():
                counts = {"used": pool.used, "cached": pool.cached, "free": pool.total - pool.used - pool.cached}
                for state, count in counts.items():
                    units.add_metric([self._model, member.id, kind, state], count)
        yield from (ready, leases, units, *self._tiers(members))

    def _tiers(self, members: Collection[Member]) -> Iterator[Metric]:
        labels = ["model_name", "worker"]
        text = "Prompt tokens that were not computed, by where their state was found."
        hits = CounterMetricFamily("baton:prefix_cache_hits", text, labels=[*labels, "tier"])
        for member in members:
            hits.add_metric([self._model, member.id, "memory"], member.status.counters.memory_hit_tokens)
            hits.add_metric([self._model, member.id, "disk"], member.status.counters.disk_hit_tokens)
        yield hits
        for field, (family, text) in _STORE_METRICS.items():
            metric = family(f"baton:stored_cache_{field}", text, labels=labels)
            for member in members:
                if store := member.status.store:
                    metric.add_metric([self._model, member.id], getattr(store, field))
            yield metric

    def _cache_config(self, decoders: list[Member]) -> Metric:
        """A gateway keeps its own picture of each server's prefix cache, of this size."""
        paged = [one.status.pools.get("full") or one.status.pools.get("window") for one in decoders]
        sizes = decoders[0].hello.page_tokens, sum(pool.total for pool in paged if pool)
        text = "Tokens in a page, and pages over the workers that decode."
        info = GaugeMetricFamily("vllm:cache_config_info", text, labels=["model_name", "block_size", "num_gpu_blocks"])
        info.add_metric([self._model, *map(str, sizes)], 1)
        return info

    def _gauge(self, name: str, text: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(name, text, labels=["model_name"])
        gauge.add_metric([self._model], value)
        return gauge


def _decoders(members: Collection[Member]) -> list[Member]:
    """Their pools are what a new request waits for, and where a conversation stays."""
    return [one for one in members if one.role != "prefill"] or list(members)


def _usage(members: Collection[Member]) -> float:
    pools = [one.status.pools for one in _decoders(members)]
    kinds = pools[0] if pools else ()
    return max((sum(one[k].used for one in pools) / sum(one[k].total for one in pools) for k in kinds), default=0)

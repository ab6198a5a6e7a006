"""Prompts beside streams, on machines whose steps take a known time."""

import itertools
import math

import pytest

from baton.cache.cache import Cache
from baton.core.experts import Sparsity
from baton.core.request import Request, Token
from baton.core.state import StateSpec
from baton.core.step import StepResult
from baton.deploy.deployment import worker_config
from baton.deploy.options import Options
from baton.models.loader import load_model
from baton.scheduler.pacing import Pacer
from baton.scheduler.scheduler import Scheduler
from support.checkpoints import edit_json

TARGET_S, STEP_TOKENS, PROMPT_TOKENS = 0.25, 2048, 4096
# Each token takes 8 of 128 experts.
EXPERTS = Sparsity(1 / 16, 10)


class Machine:
    def __init__(self, sparsity, read_s, token_s, drafts=0):
        self._sparsity, self._read_s, self._token_s = sparsity, read_s, token_s
        self._pacer, self._names = Pacer(TARGET_S, math.inf, sparsity), map(str, itertools.count())
        cache = Cache(StateSpec(16, {"full": 1}), {"full": 10**5}, prefix_caching=False)
        self.scheduler = Scheduler(cache, 64, STEP_TOKENS, self._pacer, drafts)

    def seconds(self, rows):
        """Not the pacer's own formula."""
        return max(self._read_s * self._sparsity.reads(rows), self._token_s * rows) + 0.002

    def add(self, tokens, output):
        return self.scheduler.add(next(self._names), Request([1] * tokens, tokens, tokens + output))

    def step(self):
        plan = self.scheduler.schedule().plan
        self._pacer.observe(plan, duration_s := self.seconds(sum(span.length for span in plan)))
        self.scheduler.apply(StepResult({span.sequence_id: [Token(1)] * len(span.reported_positions) for span in plan}))
        return duration_s

    def prefill_beside(self, streams):
        """The longest step, and the prompt's speed as a share of what it would be alone."""
        for _ in range(streams):
            self.add(500, 10**5)
        while self.scheduler.generated_tokens < 20 * streams:
            self.step()
        prompt, steps_s = self.add(PROMPT_TOKENS, 1), []
        while prompt.id in self.scheduler.sequences:
            steps_s.append(self.step())
        return max(steps_s), PROMPT_TOKENS / STEP_TOKENS * self.seconds(STEP_TOKENS) / sum(steps_s)


@pytest.mark.parametrize("streams", [1, 16])
@pytest.mark.parametrize(("sparsity", "read_s"), [(Sparsity(), 0.03), (EXPERTS, 0.015)])
def test_no_step_misses_a_target_that_can_be_met(sparsity, read_s, streams):
    longest_s, speed = Machine(sparsity, read_s, 0.001).prefill_beside(streams)
    assert longest_s < TARGET_S and speed > 0.7


@pytest.mark.parametrize("streams", [1, 16])
def test_a_prompt_is_not_starved_where_reading_the_experts_alone_misses_the_target(streams):
    machine = Machine(EXPERTS, 0.06, 0.002)
    longest_s, speed = machine.prefill_beside(streams)
    assert speed > 0.2 and longest_s < 1.05 * machine.seconds(128)


def test_drafts_do_not_make_a_paced_step_late():
    machine = Machine(Sparsity(), 0.03, 0.001, drafts=8)
    assert machine.prefill_beside(16)[0] < TARGET_S and machine.scheduler.drafted_tokens


@pytest.mark.parametrize(("name", "flag", "expected"), [("llama", None, 128), ("granitemoe", 50, 50)])
def test_only_experts_lengthen_the_default_step(tiny, name, flag, expected):
    graph = load_model(str(tiny(name))).graph
    config = worker_config(Options(max_num_batched_tokens=flag), graph, {}, {"full": 100}, 1000, on_gpu=False)
    assert config.step_tokens == expected


@pytest.mark.parametrize(("experts", "chosen", "expected"), [(32, 8, 512), (8, 8, 128), (256, 8, 2048)])
def test_the_default_step_gives_each_expert_its_rows(copy_of, experts, chosen, expected):
    edit_json((folder := copy_of("granitemoe")) / "config.json", num_local_experts=experts, num_experts_per_tok=chosen)
    graph = load_model(str(folder), weights=False).graph
    config = worker_config(Options(), graph, {}, {"full": 100}, 1000, on_gpu=False)
    assert config.step_tokens == expected
    read_bytes = [sum(one.read_bytes(rows) for one in graph.products(graph.body + graph.head)) for rows in (1, 5)]
    assert config.sparsity.reads(5) == pytest.approx(read_bytes[1] / read_bytes[0])

"""A worker's scheduler and kernels in this process, which is far quicker to start than an engine."""

import math

from baton.backends.cpu.backend import instruction_sets
from baton.cache.cache import Cache
from baton.core.request import Request, Sampling
from baton.runner.runner import run_step
from baton.scheduler.pacing import Pacer
from baton.scheduler.scheduler import Scheduler
from support.executors import start_executor

BEST_KERNELS = instruction_sets()[0]
_LENGTH, _SEQUENCES = 320, 8


class Stepper:
    def __init__(self, model, *, step_tokens=_LENGTH, page_tokens=16, threads=1, pages=None, caching=True, drafts=0):
        sizes = {"max_rows": step_tokens, "page_tokens": page_tokens, "vocab_size": model.graph.logits.width}
        sizes |= {"sequences": _SEQUENCES, "length": _LENGTH, "threads": threads}
        self._executor = start_executor(BEST_KERNELS, model.graph, model.weights, **sizes)
        pages = pages or _SEQUENCES * _LENGTH // page_tokens
        pools = {kind: 2 * _SEQUENCES if kind == "state" else pages for kind in model.graph.state_bytes}
        cache = Cache(model.graph.state_spec(page_tokens), pools, caching)
        self.scheduler = Scheduler(cache, _SEQUENCES, step_tokens, Pacer(math.inf, math.inf), drafts)

    def answers(self, prompts, *, temperature=0.9, max_tokens=20):
        """Each prompt's tokens, with their logprobs. The prompts arrive together."""
        scheduler, sampling = self.scheduler, Sampling(temperature, seed=11, top_logprobs=2)
        tokens = {str(index): [] for index in range(len(prompts))}
        for name, prompt in zip(tokens, prompts, strict=True):
            scheduler.add(name, Request(list(prompt), len(prompt), len(prompt) + max_tokens, sampling))
        while scheduler.sequences:
            plan = scheduler.schedule().plan
            assert plan
            for outcome in scheduler.apply(run_step(self._executor, plan)):
                assert outcome.finish != "error"
                tokens[outcome.sequence.id] += outcome.tokens
        assert not any(pool.used for pool in scheduler.cache.pools.values())
        return list(tokens.values())

"""Turns a step plan into a batch for a backend, and its picks into tokens."""

import numpy as np

from baton.backends.executor import Batch, BatchSpan, Executor, Pick, Picked
from baton.core.errors import GenerationError
from baton.core.request import Token
from baton.core.step import Span, StepPlan, StepResult
from baton.runner.picks import picks_for


def run_step(executor: Executor, plan: StepPlan) -> StepResult:
    run_body(executor, plan)
    picking = Picking(plan)
    return picking.conclude(executor.pick(picking.rows, picking.picks))


def run_body(executor: Executor, plan: StepPlan) -> None:
    for span in plan:
        for copy in span.placement.copies:
            executor.copy_page(copy.kind, copy.source, copy.destination)
    executor.forward(build_batch(plan))


class Picking:
    """The rows of a step that give a token, each with how it is picked and whose it is."""

    def __init__(self, plan: StepPlan) -> None:
        self.rows: list[int] = []
        self.picks: list[Pick] = []
        self.owners: list[Span] = []
        self._errors: dict[str, GenerationError] = {}
        first_row = 0
        for span in plan:
            try:
                picks = picks_for(span)
            except GenerationError as error:
                # Its traceback would keep the whole plan alive, in a cycle.
                self._errors[span.sequence_id] = error.with_traceback(None)
            else:
                self.picks += picks
                for position in span.reported_positions[: len(picks)]:
                    self.rows.append(first_row + position - 1 - span.start)
                    self.owners.append(span)
            first_row += span.length

    def conclude(self, picked: list[Picked]) -> StepResult:
        result = StepResult(errors=self._errors)
        for span, one in zip(self.owners, picked, strict=True):
            if one.token < 0:
                result.errors[span.sequence_id] = GenerationError("the model's logits are not finite")
            is_scored = span.sampling.top_logprobs is not None
            token = Token(one.token, one.logprob, tuple(one.top), one.rank) if is_scored else Token(one.token)
            result.tokens.setdefault(span.sequence_id, []).append(token)
        return result


def build_batch(plan: StepPlan) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    spans: list[int] = []
    pages = bytearray()
    for span in plan:
        tables = {"full": 0, "window": 0}
        for kind, table in span.placement.tables.items():
            tables[kind] = len(pages) // table.ids.itemsize - table.first
            pages += table.ids
        state = tables["full"], tables["window"], span.placement.source_slot, span.placement.target_slot
        spans += BatchSpan(len(tokens), span.start, span.length, *state, drafts=span.tentative)
        tokens += span.tokens[: span.length]
        positions += range(span.start, span.start + span.length)
    return Batch(
        np.array(tokens, np.int32),
        np.array(positions, np.int32),
        np.array(spans, np.int32).reshape(len(plan), -1),
        np.frombuffer(pages, np.int32),
        [span.adapter for span in plan],
    )

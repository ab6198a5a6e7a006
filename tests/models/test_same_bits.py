"""Every family gives the same bits however its work is scheduled, as stored and in int8."""

import numpy as np
import pytest

from baton.backends.graph import Linear, Route
from baton.models.loader import load_model
from support.checkpoints import CONFIGS, MIXES, load_reference, reference_logprobs, write_checkpoint
from support.engines import random_prompt
from support.executors import score
from support.scheduling import BEST_KERNELS, Stepper

# The longest crosses a split of the attention kernel while it decodes.
PROMPTS = [random_prompt(length) for length in (1, 15, 16, 17, 33, 70, 250)]


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("name", CONFIGS)
def test_batched_cached_chunked_and_preempted(tiny, name, quantization):
    model = load_model(str(tiny(name)), quantization=quantization)
    cold = Stepper(model, caching=False)
    alone = [cold.answers([prompt])[0] for prompt in PROMPTS]

    warm = Stepper(model)
    assert warm.answers(PROMPTS) == alone
    history, before = PROMPTS[-1] + [token.id for token in alone[-1]] + random_prompt(9), warm.scheduler.prefill_tokens
    assert warm.answers([history]) == cold.answers([history])
    assert warm.scheduler.prefill_tokens - before == len(history) - 256

    assert Stepper(model, step_tokens=7, page_tokens=8, threads=2).answers(PROMPTS) == alone

    tight = Stepper(model, step_tokens=9, pages=4)
    assert tight.answers(PROMPTS[:5]) == alone[:5]
    # Recurrent state does not grow, so a model with nothing else is never preempted.
    assert tight.scheduler.preemptions or list(model.graph.state_bytes) == ["state"]


@pytest.mark.parametrize("name", MIXES)
def test_drafts(tmp_path, name):
    # With so few tokens, the drafts find something and are sometimes right.
    model, prompts = load_model(str(write_checkpoint(tmp_path, name, vocab_size=4))), [[1], [2, 3, 1] * 9]
    drafting, settings = Stepper(model, drafts=6), {"temperature": 0.3, "max_tokens": 200}
    assert drafting.answers(prompts, **settings) == Stepper(model).answers(prompts, **settings)
    assert 0 < drafting.scheduler.accepted_tokens < drafting.scheduler.drafted_tokens


@pytest.mark.parametrize("name", CONFIGS)
def test_int8_loses_about_as_much_as_plain_rounding_and_leaves_routers_as_stored(tiny, name):
    tokens, narrow = random_prompt(60), load_model(str(tiny(name)), quantization="int8")
    plain = load_reference(tiny(name))
    exact = reference_logprobs(plain, tokens)
    for matrix in (one.data for one in plain.parameters() if one.dim() > 1):
        step = matrix.abs().amax(-1, keepdim=True) / 127
        matrix.copy_((matrix / step).round() * step)
    # Baton rounds activations too. The median leaves out the tokens that get another expert.
    bound = 3 * np.median(np.abs(reference_logprobs(plain, tokens) - exact))
    assert np.median(np.abs(score(BEST_KERNELS, narrow, tokens) - exact)) < bound
    body, weights = narrow.graph.body, narrow.graph.weights
    deciding = {op.logits.buffer for op in body if isinstance(op, Route)}
    for op in (op for op in body if isinstance(op, Linear)):
        assert weights[op.matrix].encoding.name == ("float32" if op.out.buffer in deciding else "int8")

"""Settles how a request's tokens are picked, from what it asks and what the model's authors chose."""

from array import array
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from baton.core.params import SamplingParams
from baton.core.request import Sampling, Shaping


def settle_sampling(
    params: SamplingParams, defaults: Mapping[str, Any], stop_token_ids: frozenset[int], grammar: str
) -> Sampling:
    """What all prompts of a call share. It holds for an empty prompt, until `sampling_for` moves it."""

    def chosen(name: str, plain: float) -> float:
        return float(defaults.get(name, plain) if (value := getattr(params, name)) is None else value)

    biases = params.logit_bias or {}
    banning = bool(params.min_tokens and stop_token_ids)
    shaping = Shaping(
        0,
        chosen("repetition_penalty", 1),
        float(params.presence_penalty),
        float(params.frequency_penalty),
        array("i", list(biases)).tobytes(),
        array("f", list(biases.values())).tobytes(),
        tuple(sorted(stop_token_ids)) if banning else (),
        params.min_tokens if banning else 0,
        grammar,
    )
    return Sampling(
        temperature=chosen("temperature", 1),
        top_p=chosen("top_p", 1),
        top_k=max(0, int(chosen("top_k", 0))),
        top_logprobs=max((one for one in (params.logprobs, params.prompt_logprobs) if one is not None), default=None),
        min_p=chosen("min_p", 0),
        shaping=None if shaping == Shaping(0) else shaping,
    )


def sampling_for(prompt_length: int, settled: Sampling, seed: int) -> Sampling:
    if shaping := settled.shaping:
        ban_until = prompt_length + shaping.ban_until if shaping.banned_tokens else 0
        shaping = replace(shaping, prompt_length=prompt_length, ban_until=ban_until)
    return replace(settled, seed=seed, shaping=shaping)

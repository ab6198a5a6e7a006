"""Tells from a chat template how its model calls tools."""

import functools

from baton.text.calls import (
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    lfm,
    minimax,
    mistral,
    nemotron,
    phi,
    plain,
    qwen,
)
from baton.text.calls.shared.format import CallFormat

# The first that knows the template counts. GLM and Qwen share Hermes' markers, and Phi shares Granite's.
_FORMATS = harmony, gemma, deepseek, kimi, minimax, glm, qwen, hermes, lfm, phi, granite, nemotron, mistral, plain


@functools.lru_cache(16)
def call_format(template: str) -> CallFormat:
    template = template.replace('\\"', '"')
    found = (module.recognise(template) for module in _FORMATS)
    return next(filter(None, found), plain.PLAIN_JSON)

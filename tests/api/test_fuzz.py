"""Requests drawn from the server's own OpenAPI description. Set FUZZ_EXAMPLES for a longer run."""

import json
import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support.chats import HI, TEMPLATES, TOOLS, WEATHER_SCHEMA
from support.engines import HANDOFF_FLAGS, Server, is_idle, wait_until, workers

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "25"))
# Hardly any drawn body is valid as a whole. So each of its fields is also tried alone, in a body that is.
VALID = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 4, "tools": TOOLS, "tool_choice": "required"},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
    "/v1/messages": {"messages": HI, "max_tokens": 4, "tools": [{"name": "weather", "input_schema": WEATHER_SCHEMA}]},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"messages": HI},
    "/detokenize": {"tokens": [1]},
    "/inference/v1/generate": {"token_ids": [1], "sampling_params": {"max_tokens": 4}},
    "/generate/": {"prompts": [[1]], "max_tokens": 4},
}
# This server refuses them whatever their fields.
REFUSED = {
    "/update_weights_from_disk": {"model_path": "/no/such"},
    "/update_weights": {"weight_dir": "/no/such"},
    **{
        f"{path}_lora_adapter": {"lora_name": "a", "lora_path": "/no/such"}
        for path in ("/v1/load", "/load", "/v1/unload")
    },
}
BODIES = VALID | REFUSED


@pytest.fixture(scope="module")
def server(tiny):
    with Server(
        tiny("llama"), *HANDOFF_FLAGS, "--max-model-len", 512, "--chat-template", TEMPLATES["hermes"]
    ) as server:
        yield server


@pytest.mark.parametrize("path", BODIES)
def test_no_request_gets_a_500_or_harms_a_worker(server, path):
    description = server.http.get("/openapi.json").json()
    # A render route does the first part of its parent's work, on the same body.
    posted = {one.removesuffix("/render") for one, methods in description["paths"].items() if "post" in methods}
    assert posted == BODIES.keys()
    operation, statuses = schemathesis.openapi.from_dict(description)[path]["POST"], set()

    @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
    def send(case):
        fields = case.body if isinstance(case.body, dict) else {}
        for body in [fields or repr(case.body), *({**BODIES[path], name: value} for name, value in fields.items())]:
            response = server.http.post(path, content=json.dumps(body))
            assert response.status_code < 500, (body, response.text)
            assert response.status_code >= 400 or '"error":{' not in response.text, (body, response.text)
            statuses.add(response.status_code)

    send()
    assert statuses >= ({200, 400} if path in VALID else {400})
    wait_until(lambda: is_idle(server))
    assert not any(worker["restarts"] for worker in workers(server).values())

"""A tool loop and an overflow through each of LiteLLM's ways to the server at the given URL, whole and streamed."""

import os
import sys
from pathlib import Path

import pytest

# Or the import would download a list of prices.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
import litellm

URL = sys.argv[1]
READ = {"name": "read", "parameters": {"type": "object", "properties": {"name": {"type": "string"}}}}


def reply_to(messages, stream, **way):
    tools = [{"type": "function", "function": READ}]
    reply = litellm.completion(messages=messages, tools=tools, stream=stream, api_key="unused", **way)
    return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message


for model, base in (("hosted_vllm/m", f"{URL}/v1"), ("anthropic/m", URL), ("openai/responses/m", f"{URL}/v1")):
    for stream in (False, True):
        print(model, stream)
        messages = [{"role": "user", "content": "Read the note."}]
        messages.append(message := reply_to(messages, stream, model=model, api_base=base))
        (call,) = message.tool_calls
        assert (call.function.name, call.function.arguments) == ("read", '{"name": "note.txt"}')
        messages.append({"role": "tool", "tool_call_id": call.id, "content": Path("note.txt").read_text()})
        assert reply_to(messages, stream, model=model, api_base=base).content == "Done."
        with pytest.raises(litellm.ContextWindowExceededError):
            reply_to([{"role": "user", "content": "1" * 30_000}], stream, model=model, api_base=base)

"""Tool loops on `tool_choice: "auto"` with a real model whose template knows no tools."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.engines import Server

pytestmark = [
    pytest.mark.skipif(os.environ.get("BATON_TEST_LARGE") != "1", reason="needs BATON_TEST_LARGE=1"),
    pytest.mark.timeout(1800),
]
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# Each tool's description, and the type of each argument.
TOOLS = {
    "get_weather": ("Get the current weather in a city.", {"city": "string"}),
    "multiply": ("Multiply two numbers.", {"a": "number", "b": "number"}),
    "get_stock_price": ("Get the latest price of a stock.", {"ticker": "string"}),
    "read_file": ("Read a file and return its text.", {"path": "string"}),
    "list_files": ("List the files in a folder.", {"folder": "string"}),
    "order_status": ("Look up an order.", {"order_id": "string"}),
    "send_email": ("Send an email.", {"to": "string", "body": "string"}),
    "find_user": ("Find a user's id by name.", {"name": "string"}),
    "convert_currency": ("Convert money.", {"amount": "number", "source": "string", "target": "string"}),
    "search_wiki": ("Search the company's wiki.", {"query": "string"}),
    "run_shell": ("Run a shell command.", {"command": "string"}),
}
# The question, the tool that answers it, what its arguments must hold, its result, and what the answer must hold.
TASKS = [
    ("How warm is it in Tokyo right now?", "get_weather", "Tokyo", "23 C and sunny", "23"),
    ("What's the weather like in Berlin?", "get_weather", "Berlin", "Snow, -3 C", "snow"),
    ("Convert 250 US dollars to euros.", "convert_currency", "250", '{"amount": 229.6}', "229.6"),
    ("What does the wiki give as the wifi password?", "search_wiki", "wifi", "Wifi: plum-otter-55", "plum-otter-55"),
    ("Which files are in the folder docs?", "list_files", "docs", '["intro.md", "zebra.md"]', "zebra"),
    ("Run uname -r and tell me the kernel version.", "run_shell", "uname", "6.8.12", "6.8.12"),
    ("Email bob@example.com to say that I am late.", "send_email", "bob@example.com", "Sent.", "sent"),
    ("Check the status of order 77812.", "order_status", "77812", "delayed until Friday", "friday"),
    ("Multiply 37 by 91.", "multiply", "37", "3367", "3367"),
    ("Give me the price of NVDA.", "get_stock_price", "NVDA", '{"price": 118.2}', "118.2"),
    ("Read notes.txt and tell me who comes to dinner.", "read_file", "notes.txt", "Dinner with Ingrid.", "ingrid"),
    ("What is the user id of Chen?", "find_user", "Chen", "5120", "5120"),
]


@pytest.fixture(scope="module")
def server():
    with Server(MODEL) as server:
        yield server


def described(name):
    description, types = TOOLS[name]
    schema = {"type": "object", "properties": {key: {"type": one} for key, one in types.items()}, "required": [*types]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def failure(client, question, tool, argument, result, answer):
    """The conversation, unless the loop ends well. The right tool is one of three."""
    offered = sorted([tool, *[name for name in TOOLS if name != tool][:2]])
    messages = [{"role": "user", "content": question}]
    for _ in range(3):
        fields = {"tools": list(map(described, offered)), "temperature": 0, "max_tokens": 80}
        messages.append(client.chat.completions.create(model="m", messages=messages, **fields).choices[0].message)
        if not (calls := messages[-1].tool_calls):
            return None if len(messages) > 2 and answer in messages[-1].content.lower() else messages
        for call in calls:
            name, arguments = call.function.name, call.function.arguments
            if name != tool or argument not in arguments or json.loads(arguments).keys() != TOOLS[tool][1].keys():
                return messages
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return messages


def test_nearly_all_loops_complete(server):
    with ThreadPoolExecutor(len(TASKS)) as pool:
        failures = list(filter(None, pool.map(lambda task: failure(server.openai, *task), TASKS)))
    assert len(failures) <= 2, failures


def test_the_example(server):
    example = Path(__file__).parents[2] / "examples" / "tool_loop.py"
    call, answer = subprocess.check_output([sys.executable, example, server.url], text=True).split("\nanswer: ")
    assert call.startswith('get_weather({"city": "Paris"})')
    assert "17" in answer

"""The routes and the official clients, in this process, over an engine that says what it is told to."""

import asyncio
import json
from types import SimpleNamespace

import anthropic
import anyio.from_thread
import openai
from starlette.testclient import TestClient

from baton.api.app import create_app
from baton.api.guard import Keys
from baton.core.request import Token, Update
from support.walkers import Walker


class Reciter:
    """Sends its text a token at a time, until a stop token or the limit. It does not end by itself."""

    def __init__(self, prompter):
        self.prompter, self.closed, self.text = prompter, asyncio.Event(), ""
        self.request, self.steering = None, SimpleNamespace(adapter_paths={})

    def submit(self, requests, on_update, label, ticket):
        (self.request,) = (request,) = requests
        tokens = self.prompter.tokenizer.encode(f"{self.text} and on and on")[
            : request.max_length - len(request.tokens)
        ]
        for count, token in enumerate(tokens, 1):
            finish = "stop" if token in request.stop_token_ids else "length" if count == len(tokens) else None
            on_update(Update("only", [Token(token)], 0, finish))
            if finish:
                break
        return ["only"]

    def cancel(self, request_id, answered=False):
        pass


class RecitingApi:
    def __init__(self, folder, style, as_tokens, stack):
        self.walker = Walker(folder, style, as_tokens)
        self.engine = Reciter(self.walker.prompter)
        self.http = TestClient(create_app(self.engine, ["m"], Keys()))
        # One event loop for all requests, as in a server.
        self.http.portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
        self.openai = openai.OpenAI(base_url="http://testserver/v1", api_key="unused", http_client=self.http)
        self.claude = anthropic.Anthropic(base_url="http://testserver", api_key="unused", http_client=self.http)

    def will_say(self, text):
        self.engine.text = f"{text}<|end|>"

    @property
    def prompt(self):
        """Of the last request."""
        return self.walker.tokenizer.decode(self.engine.request.tokens)


def call(name, /, **arguments):
    """In the style "hermes"."""
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>"

"""Ten turns in the shape of each agent, and how many of their tokens simulated workers find cached."""

import itertools
import json
import random
from functools import partial
from typing import NamedTuple

import msgspec

from baton.bench.prompts import STORY
from baton.core.request import Request, Token, Update
from baton.core.state import StateSpec
from baton.core.step import StepResult
from baton.plan.fleet import Fleet, Seat
from baton.protocol.control import Duty, Join
from baton.protocol.messages import Peer
from baton.worker.worker import Worker
from support.fleets import CONFIG, HARDWARE

# Whether the model calls in each turn. After an answer, the user asks again.
CALLS = [True, True, True, False, False, True, True, False, True, False]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def prose(words, seed):
    return " ".join(random.Random(seed).choices(STORY.split(), k=words))


def tools(count):
    return [{"name": f"read_{index}", "description": prose(25, index), "parameters": SCHEMA} for index in range(count)]


def text_blocks(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


class ChatClient:
    """A program of one's own, which sends each message back as it came."""

    def __init__(self, http):
        self.http, self.history = http, [{"role": "system", "content": prose(60, "system")}]

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def ask(self, text):
        self.history.append({"role": "user", "content": text})

    def turn(self, result):
        """Returns whether the model called."""
        listed = [{"type": "function", "function": tool} for tool in tools(3)]
        message = self.post("/v1/chat/completions", messages=self.history, tools=listed)["choices"][0]["message"]
        calls = message.get("tool_calls") or []
        self.history += [message, *({"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls)]
        return bool(calls)


class ClaudeCode(ChatClient):
    """Its first system block changes with each request, and it adds system turns as it goes."""

    def __init__(self, http):
        self.http, self.history, self.counts = http, [], itertools.count()

    def ask(self, text):
        self.history += [
            {"role": "user", "content": text_blocks("<system-reminder>Be brief.</system-reminder>", text)},
            {"role": "system", "content": text_blocks(prose(10, text))},
        ]

    def turn(self, result):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={(count := next(self.counts)):05};"
        listed = [{"name": one["name"], "description": one["description"], "input_schema": SCHEMA} for one in tools(8)]
        fields = {"system": text_blocks(billing, prose(200, "system")), "tools": listed, "max_tokens": 32_000}
        blocks = self.post("/v1/messages", messages=self.history, thinking={"type": "adaptive"}, **fields)["content"]
        self.history.append({"role": "assistant", "content": blocks})
        uses = [block for block in blocks if block["type"] == "tool_use"]
        if results := [{"type": "tool_result", "tool_use_id": use["id"], "content": result} for use in uses]:
            self.history.append({"role": "user", "content": results})
            self.history += [{"role": "system", "content": f"{count} files are open."}] * (count % 2)
        return bool(uses)


class AgentsSdk(ChatClient):
    def __init__(self, http):
        self.http, self.history = http, []
        self.fields = {"instructions": prose(60, "system"), "tools": [{"type": "function", **one} for one in tools(3)]}

    def turn(self, result):
        items = self.post("/v1/responses", input=self.history, **self.fields)["output"]
        calls = [item for item in items if item["type"] == "function_call"]
        results = [{"type": "function_call_output", "call_id": call["call_id"], "output": result} for call in calls]
        self.history += [*items, *results]
        return bool(calls)


class Codex(AgentsSdk):
    """Its instructions are developer turns, and it adds one whenever a setting changes."""

    def __init__(self, http):
        self.http, self.history = http, []
        listed = [{"type": "function", **one} for one in tools(4)]
        self.fields = {"tools": listed, "store": False, "reasoning": {"effort": "medium"}, "prompt_cache_key": "one"}
        self._say("developer", prose(300, "system"))

    def ask(self, text):
        self._say("developer", prose(10, text))
        self._say("user", "<environment_context>/home</environment_context>")
        self._say("user", text)

    def _say(self, role, text):
        self.history.append({"type": "message", "role": role, "content": text_blocks(text, kind="input_text")})


CLIENTS = {"chat": ChatClient, "claude code": ClaudeCode, "codex": Codex, "agents sdk": AgentsSdk}


class Turn(NamedTuple):
    request: Request
    reply: list[int]


def recited(engine):
    tokens = engine.prompter.tokenizer.encode(engine.text)
    return tokens[: next(end for end, token in enumerate(tokens, 1) if token in engine.request.stop_token_ids)]


def converse(client, engine, spell, calls=CALLS):
    """`spell` gives the model's text for a thought and either a call or an answer. `engine` recites it."""
    turns, called = [], False
    for index, will_call in enumerate(calls):
        if not called:
            client.ask(prose(12, f"question {index}"))
        call = json.dumps({"name": "read_0", "arguments": {"path": f"{index}.txt"}})
        engine.text = spell(prose(12, f"thought {index}"), *((call, "") if will_call else ("", prose(12, index))))
        called = client.turn(prose(50, f"result {index}"))
        assert called == will_call
        turns.append(Turn(engine.request, recited(engine)))
    return turns


class _RecitingSeat(Seat):
    def _run_step(self, plan):
        whole = self._fleet.whole
        ends = {span.sequence_id: end for span in plan if (end := span.start + span.length) >= span.report_from}
        result = StepResult({name: [Token(whole[end])] for name, end in ends.items()})
        self.later(0.001, partial(self.worker.step_done, result))


class Replay(Fleet):
    """The product's router, workers and caches, with a model that says what it said before."""

    def __init__(self, roles, pool_sizes, **settings):
        super().__init__([], HARDWARE)
        spec = StateSpec(16, dict.fromkeys(pool_sizes, 1), 128 * ("window" in pool_sizes))
        config = msgspec.structs.replace(CONFIG, spec=spec, pool_sizes=pool_sizes, max_length=65_536, **settings)
        for index, role in enumerate(roles):
            seat = self.seats[f"w{index}"] = _RecitingSeat(self, Worker(Peer(f"w{index}"), config))
            self.route(self.router.join(Join(seat.name, Duty(role), seat.name, seat.worker.hello())))

    def hits(self, turns):
        """Each turn's cached tokens, as its usage gives them."""
        self._hits = []
        for request, reply in turns:
            # A step is planned before the one that ends the reply is known to.
            self.whole = [*request.tokens, *reply, 0]
            self.submit(request)
            self.run()
        return self._hits

    def hit_rate(self, turns):
        """Of all that each turn could have found: the prompt before it, and that one's reply with its reasoning."""
        seen = (len(request.tokens + reply) for request, reply in turns[:-1])
        return sum(self.hits(turns)) / sum(seen)

    def _to_client(self, news):
        if isinstance(news, Update) and news.finish:
            assert news.finish == "stop"
            self._hits.append(news.cached_tokens)

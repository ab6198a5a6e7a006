"""The keys, the size of headers, request ids, the template's sandbox and the log."""

import http.client
import json
import os
import socket
import subprocess

import anthropic
import openai
import pytest

from baton import StartupError
from baton.cli.main import command_parser
from baton.cli.serving import Http
from support.chats import HI
from support.engines import BATON, Server, counter, is_idle, random_prompt, wait_until
from support.planting import RAISING_PROMPT

KEY = {"Authorization": "Bearer first"}
SITE = "https://chat.example"
SECRET_TEXT = "my secret recipe"


@pytest.fixture(scope="module")
def server(tiny, plants):
    template = "{{ messages[0].content }}{% if escape %}{{ messages.__class__.__mro__ }}{% endif %}"
    env = plants.env | {"BATON_ADMIN_KEY": "boss"}
    cors = "--allowed-origins", json.dumps([SITE]), "--allowed-methods", '["POST", "PATCH"]', "--allow-credentials"
    with Server(tiny("llama"), "--api-key", "first", "second", "--chat-template", template, *cors, env=env) as server:
        server.http.headers.update(KEY)
        yield server


def test_every_route_but_health_needs_a_key(server):
    def status(path, **headers):
        request = server.http.build_request("POST" if "post" in paths.get(path, ()) else "GET", path, json={})
        del request.headers["Authorization"]
        request.headers.update(headers)
        return server.http.send(request).status_code

    paths = server.http.get("/openapi.json").json()["paths"]
    for path in {*paths, "/openapi.json", "/v1/models/m", "/nowhere", "/health/"} - {"/health"}:
        for wrong in ({}, {"Authorization": "Bearer firs"}, {"Authorization": "first"}, {"x-api-key": ""}):
            assert status(path, **wrong) == 401, path
        for right in (KEY, {"Authorization": "bearer second"}, {"x-api-key": "second"}):
            assert status(path, **right) != 401, path
    assert status("/health") == 200


def test_only_the_named_sites_may_call(server):
    def preflight(path="/v1/messages", origin=SITE, method="POST"):
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": "x-api-key"}
        response = server.http.options(path, headers={"Origin": origin, "Authorization": "", **asked})
        return response.is_success and response.headers["Access-Control-Allow-Origin"]

    assert preflight() == SITE
    assert not preflight(origin="https://other.example")
    assert not preflight(method="GET")
    assert not preflight("/workers/both-0", method="PATCH")
    for fields, key, status in (({}, KEY, 200), ({"stream": True}, KEY, 200), ({}, {"Authorization": ""}, 401)):
        response = server.http.post("/v1/completions", json={"prompt": "Hi", **fields}, headers={"Origin": SITE, **key})
        allowed = [response.headers[f"Access-Control-Allow-{what}"] for what in ("Origin", "Credentials")]
        assert (response.status_code, allowed) == (status, [SITE, "true"])
        assert "X-Request-Id" in response.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--allowed-origins", "*"], "must be a JSON list"),
        (["--allowed-origins", f'["{SITE}/"]'], "SCHEME://HOST"),
        (["--allow-credentials"], "until --allowed-origins"),
        (["--sse-keep-alive-interval", "nan"], "from 0 to 86400"),
    ],
)
def test_http_flags_that_are_refused(flags, problem, capsys):
    with pytest.raises((SystemExit, StartupError)) as caught:
        Http.take_from(vars(command_parser().parse_args(["serve", "m", *flags])), "m")
    assert problem in f"{caught.value}{capsys.readouterr().err}"


def test_the_official_clients_send_it(server):
    with pytest.raises(openai.AuthenticationError):
        server.openai.models.list()
    assert server.openai.with_options(api_key="second").models.list().data
    with anthropic.Anthropic(base_url=str(server.http.base_url), api_key="wrong") as claude:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            claude.messages.count_tokens(model="m", messages=HI)
        assert claude.with_options(api_key="first").messages.count_tokens(model="m", messages=HI).input_tokens


def test_only_the_admin_key_changes_a_worker(server):
    def baton(*words, **env):
        return subprocess.run([*BATON, *words, server.url], capture_output=True, text=True, env=os.environ | env)

    def drain_with(key):
        headers = {"Authorization": f"Bearer {key}"}
        return server.http.patch("/workers/both-0", json={"draining": True}, headers=headers).status_code

    assert [drain_with("first"), drain_with("bos")] == [403, 401]
    assert "give --admin-key" in baton("role", "both-0", "decode", BATON_API_KEY="first").stderr
    assert [(one["state"], one["role"]) for one in server.status()["workers"]] == [("ready", "both")]
    assert baton("drain", "both-0", BATON_ADMIN_KEY="boss").stdout == "both-0 is drained\n"
    assert baton("role", "both-0", "decode", "--admin-key", "boss").returncode == 0
    assert "both-0 is told to drain" in server.log
    assert "both-0 changes its role from both to decode" in server.log
    undo = {"role": "both", "draining": False}
    assert server.http.patch("/workers/both-0", json=undo, headers={"x-api-key": "boss"}).json()["state"] == "ready"


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"GET /status HTTP/1.1\r\nX: " + b"a" * 60_000 + b"\r\n\r\n", 401),
        (b"GET /status HTTP/1.1\r\nX: " + b"a" * 66_000 + b"\r\n\r\n", 431),
        (b"GET /status HTTP/1.1\r\nX: " + b"a" * 2**24, 431),
        (b"GET /status HTTP/1.1\r\n" + b"a: b\r\n" * 2**21, 431),
        (b"GET /" + b"a" * 66_000 + b" HTTP/1.1\r\n\r\n", 414),
        (b"GET /" + b"a" * 2**24, 414),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else value,
)
def test_a_large_head_is_refused_without_waiting_for_its_end(server, head, status):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as sock:
        sock.sendall(head)
        (response := http.client.HTTPResponse(sock)).begin()
        assert response.status == status
        assert ("65536 bytes" in json.load(response)["error"]["message"]) == (status != 401)


@pytest.mark.parametrize("flag", ["--api-key", "--admin-key"])
def test_an_empty_key_is_refused(tiny, flag):
    result = subprocess.run([*BATON, "serve", tiny("llama"), flag, ""], capture_output=True, text=True)
    assert (result.returncode, "cannot be empty" in result.stderr) == (1, True)


def test_two_live_requests_may_share_an_id(server, plants):
    prompt, headers = random_prompt(8), {"X-Request-Id": "same"}
    body = {"prompt": prompt, "max_tokens": 9, "temperature": 0, "ignore_eos": True, "stream": True}
    plants.turn_on("hold-step-from-10")
    with server.http.stream("POST", "/v1/completions", json=body, headers=headers) as kept:
        with server.http.stream("POST", "/v1/completions", json=body, headers=headers) as dropped:
            assert kept.headers["x-request-id"] == dropped.headers["x-request-id"] == "same"
        wait_until(lambda: counter(server, "cancellations") == 1)
        plants.clear()
        assert '"finish_reason":"length"' in kept.read().decode()
    assert is_idle(server)
    assert server.http.get("/status", headers={"X-Request-Id": "a b"}).headers["x-request-id"].isalnum()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"chat_template_kwargs": {"escape": True}}, "unsafe"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    ],
)
def test_templates_are_sandboxed_and_the_servers_own(server, fields, named):
    response = server.http.post("/v1/chat/completions", json={"messages": HI, **fields})
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)


def test_prompts_stay_out_of_the_log(server):
    for fields in ({}, {"max_tokens": 10**6}, {"guided_regex": f"({SECRET_TEXT}"}, {"guided_choice": [SECRET_TEXT]}):
        server.post(SECRET_TEXT, **fields)
    assert "secret" not in server.log
    assert "anyone who can reach" not in server.log


def test_a_failure_in_a_stream_makes_each_sdk_raise(server, plants):
    text = server.http.post("/detokenize", json={"tokens": RAISING_PROMPT}).json()["prompt"]
    plants.turn_on("poison")
    with pytest.raises(openai.APIError, match="planted"):
        list(server.openai.with_options(api_key="first").responses.create(model="m", input=text, stream=True))
    with anthropic.Anthropic(base_url=server.url, api_key="first") as claude:
        events = claude.messages.create(
            model="m", messages=[{"role": "user", "content": text}], max_tokens=9, stream=True
        )
        with pytest.raises(anthropic.APIStatusError, match="planted"):
            list(events)
    plants.clear()

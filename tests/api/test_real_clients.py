"""Agents' own programs, through real tool loops against a scripted model, where only loopback can be reached."""

import os
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from shutil import which

import pytest

from support.agents import Home, ScriptedServer, write_long_model
from support.engines import HANDOFF_FLAGS
from support.networks import own_network
from support.reciting import call

pytestmark = pytest.mark.skipif(not os.environ.get("BATON_TEST_CLIENTS"), reason="BATON_TEST_CLIENTS is not set")
CONTEXT_TOKENS = 20_000
CODEX_CONFIG = """
model = "{model}"
model_provider = "baton"
model_context_window = 16_000
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.baton]
name = "Baton"
base_url = "{url}/v1"
env_key = "BATON_API_KEY"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, plants):
    model = write_long_model(tmp_path_factory.mktemp("model"))
    # Codex offers free-form tools and a search among tools only to models whose names it knows.
    flags = "--served-model-name", "m", "gpt-5.5", "--max-model-len", CONTEXT_TOKENS, "--sse-keep-alive-interval", 0.5
    with own_network(), ScriptedServer(model, plants, *HANDOFF_FLAGS, *flags) as server:
        yield server


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path)
    (home.project / "note.txt").write_text("plum")
    return home


@pytest.fixture
def claude(server, home):
    program = which("claude") or pytest.skip("Claude Code is not installed")
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_MODEL": "m",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "m",
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return lambda *words: home.run(program, "--print", *words, **variables)


@pytest.fixture
def codex(server, home):
    program = which("codex") or pytest.skip("Codex is not installed")
    (home.folder / ".codex").mkdir()

    def run(*words, model="m"):
        (home.folder / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=model, url=server.url))
        return home.run(program, "exec", "--skip-git-repo-check", *words, BATON_API_KEY="unused")

    return run


def check_loop(server, ran, *results):
    """Each prompt went on from the one before, and the last held the reasoning and each tool's result."""
    assert ran.stdout.strip() == "Done.", ran.stdout + ran.stderr
    prompts = server.prompts
    assert len(prompts) == len(results) + 1
    for (earlier, later), result in zip(pairwise(prompts), results, strict=True):
        assert later.startswith(earlier)
        assert result in later[len(earlier) :]
    assert "<think>Look first.</think>" in prompts[-1]


def test_claude_code(server, home, claude):
    read = "<think>Look first.</think>" + call("Read", file_path=str(home.project / "note.txt"))
    server.will_say(read, call("ToolSearch", query="select:CronList", max_results=1), call("CronList"), "Done.")
    check_loop(server, claude("Read the note."), "plum", "You can now call this tool", "No scheduled jobs")


def test_claude_codes_subagent_gets_the_served_model(server, claude):
    task = call("Agent", description="Look", prompt="Look around.", model="haiku", run_in_background=False)
    server.will_say(task, "Nothing here.", "Done.")
    assert claude("Delegate.").stdout.strip() == "Done."
    assert "Nothing here." in server.prompts[-1]


def test_claude_code_compacts(server, home, claude):
    for name in "ab":
        (home.project / name).write_text("".join(f"{number}\n" for number in range(10_000, 10_500)))
    # The second result outgrows the context.
    reads = [call("Read", file_path=str(home.project / name)) for name in "ab"]
    server.will_say(*reads, "<summary>Both were read.</summary>", "Done.")
    ran = claude("Read both.")
    assert ran.stdout.strip() == "Done.", ran.stdout + ran.stderr
    assert "Both were read." in server.prompts[-1]


def test_codex(server, codex):
    server.will_say(
        "<think>Look first.</think>" + call("exec_command", cmd="cat note.txt"), call("goals__get_goal"), "Done."
    )
    check_loop(server, codex("Read the note."), "plum", '"goal":null')


def test_codex_with_a_patch_and_a_search(server, home, codex):
    patch = call("apply_patch", input='*** Begin Patch\n*** Add File: new.txt\n+"pear"\n*** End Patch\n')
    search = call("tool_search", limit=1, query="get_goal")
    server.will_say(f"<think>Look first.</think>{patch}", search, call("goals__get_goal"), "Done.")
    check_loop(server, codex("Write.", model="gpt-5.5"), "A new.txt", "You can now call this tool", '"goal":null')
    assert (home.project / "new.txt").read_text() == '"pear"\n'


def test_codex_compacts(server, codex):
    server.will_say(*[call("exec_command", cmd="seq 10000 11000")] * 2, "The story so far.", "Done.")
    # The request for a summary overflows too, and Codex then drops old items until it fits.
    ran = codex("Count.")
    assert ran.stdout.strip() == "Done.", ran.stderr
    assert len(server.prompts[2]) < len(server.prompts[1])
    assert "The story so far." in server.prompts[-1]


@pytest.mark.parametrize(("package", "turns"), [("agents", 4), ("litellm", 6)])
def test_python_clients(server, home, package, turns):
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    server.will_say(*["<think>Look first.</think>" + call("read", name="note.txt"), "Done."] * turns)
    program = Path(__file__).parent / f"clients/with_{package}.py"
    ran = home.run(sys.executable, program, server.url, PYTHONPATH=os.pathsep.join(sys.path))
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ["plum" in prompt for prompt in server.prompts] == [False, True] * turns

"""Command lines that were written for vLLM."""

import shlex

import pytest

from baton import StartupError
from baton.cli.main import command_parser
from baton.cli.parsing import parse_command
from baton.deploy.options import Options


def parse(line):
    command, *words = shlex.split(line)
    return parse_command(command_parser().commands[command], words)


def test_what_is_not_needed_gets_a_line_each(caplog):
    flags = """--enable-auto-tool-choice --tool-call-parser hermes -pp 1 --quantization awq --swap_space=4
        --no-enable-chunked-prefill --max-lora-rank 64"""
    assert parse(f"serve --trust-remote-code m {flags}") == parse("serve m")
    assert len(caplog.messages) == 8
    assert "--trust-remote-code is not needed: code in a checkpoint is never run" in caplog.messages


def test_what_means_something_keeps_its_meaning():
    flags = """--model a_b --max_model_len 32k --max-num-batched-tokens=2K --seed 0 --gpu-memory-utilization 0.9 -q int8
        --override-generation-config '{"top_k": 2}' --decode-args --no_enable_prefix_caching --served-model-name x_y"""
    assert parse(f"serve {flags}") == parse("serve a_b") | {
        "max_model_len": 32_000,
        "max_num_batched_tokens": 2048,
        "seed": 0,
        "gpu_memory_utilization": 0.9,
        "quantization": "int8",
        "override_generation_config": {"top_k": 2},
        "decode_args": "--no-enable-prefix-caching",
        "served_model_name": ["x_y"],
    }
    assert Options(decode=1, decode_args="--max_num_seqs 3").workers()[0][2].max_num_seqs == 3
    modules = ["a=/x=y", '{"name": "b", "path": "/z", "base_model_name": "m"}']
    assert Options(enable_lora=True, lora_modules=modules).adapter_paths == {"a": "/x=y", "b": "/z"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve m --prefil 1", "--prefil is unknown: did you mean --prefill?"),
        ("serve --max_len 5 m", "did you mean --max-model-len?"),
        ("status --jsn", "did you mean --json?"),
        ("serve m --zzzzzzzzzzzz", "nothing like it"),
        ("serve m --pipeline-parallel-size 2", "cannot be 2: use --tensor-parallel-size"),
        ("serve m --kv-transfer-config {}", "use --prefill N --decode N"),
        ("worker m --router r --logprobs-mode processed_logprobs", "always the model's own"),
        ("serve m --max-model-len 3x", "invalid int value"),
        ("serve m --config /no/such.yaml", "cannot read /no/such.yaml"),
        ("serve m n", "unrecognized arguments: n"),
    ],
)
def test_any_other_gets_the_nearest_flag_or_the_reason(line, words):
    with pytest.raises(StartupError) as caught:
        parse(line)
    assert words in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_command_line(tmp_path, encoding):
    (path := tmp_path / "f.yaml").write_text(
        """# A comment.
model: m
port: 1
max_model_len: 99
served-model-name: [x, y]
enable-prefix-caching: false
enable-log-requests: true
trust-remote-code: true
enforce-eager: false
tokenizer: null
allowed-origins: ["*"]
override-generation-config: {temperature: 0.5}
""",
        encoding,
        newline="\r\n",
    )
    same = """--max-model-len 99 --served-model-name x y --enable-log-requests --allowed-origins '["*"]'
        --override-generation-config '{"temperature": 0.5}'"""
    assert parse(f"serve --config {path}") == parse(f"serve m --port 1 --no-enable-prefix-caching {same}")
    own = "n --port 2 --enable-prefix-caching"
    assert parse(f"serve --config={path} {own}") == parse(f"serve {own} {same}")


def test_a_short_flag_counts_before_a_config_file(tmp_path):
    (tmp_path / "f.yaml").write_text("input-file: a\noutput-file: b")
    assert parse(f"run-batch m -o c --config {tmp_path / 'f.yaml'}") == parse("run-batch m -i a -o c")
    (tmp_path / "f.yaml").write_text("api-server-count: 2")
    assert parse(f"serve m -asc 3 --config {tmp_path / 'f.yaml'}") == parse("serve m --api-server-count 3")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- a", "a line for each flag"),
        ("a: [", "not valid YAML"),
        ("prot: 1", "did you mean --port"),
        ("a: !!python/name:os.system", "not valid YAML"),
    ],
)
def test_a_bad_config_file(tmp_path, text, words):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(StartupError, match=words):
        parse(f"serve m --config {tmp_path / 'f.yaml'}")

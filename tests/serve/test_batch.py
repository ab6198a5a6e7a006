"""`baton run-batch`."""

import json
import os
import signal

import pytest
from openai.types.chat import ChatCompletion

from baton import StartupError
from baton.api.bodies import MAX_BODY_BYTES
from baton.serve.batch_files import BatchFiles, Result
from support.engines import Command, random_prompt, wait_until
from support.planting import KILLING_PROMPT


def request(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": {"model": "m", **body}})


def job(model, folder, *flags, **settings):
    files = "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"
    return Command("run-batch", model, *files, "--served-model-name", "m", "--seed", 0, *flags, **settings)


def results(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


def test_a_bad_line_gets_an_error_and_the_rest_run(tiny, tmp_path):
    lines = [
        request("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=3),
        "",
        '{"custom_id": "cut',
        request("embedding", "/v1/embeddings", input="a"),
        request("streamed", prompt="a", stream=True),
        request("empty", prompt=""),
        request("other", prompt="a", model="x"),
        request("huge", prompt="a" * MAX_BODY_BYTES),
        '{"url": "/v1/completions", "body": {}}',
        "\udcff",
        request("responses", "/v1/responses", input="Hi", max_output_tokens=3),
    ]
    (tmp_path / "in.jsonl").write_text("\r\n".join(lines), "utf-8-sig", "surrogateescape")
    with job(tiny("llama"), tmp_path) as command:
        assert command.process.wait(60) == 0
        assert "has 10 results, of which 8 are errors" in command.log
    found = results(tmp_path)
    assert [
        (one["custom_id"], one["response"]["status_code"] if one["response"] else f"line {one['error']['line']}")
        for one in found
    ] == [
        ("chat", 200),
        (None, "line 3"),
        ("embedding", "line 4"),
        ("streamed", "line 5"),
        ("empty", 400),
        ("other", 404),
        (None, "line 8"),
        (None, "line 9"),
        (None, "line 10"),
        ("responses", 200),
    ]
    assert ChatCompletion.model_validate(found[0]["response"]["body"]).usage.completion_tokens == 3
    assert "custom_id" in found[7]["error"]["message"]


def test_an_interrupted_job_goes_on_where_it_stopped(tiny, tmp_path, plants):
    lengths = [10] * 70 + [50] + [10] * 30
    lines = [
        request(f"r{n}", prompt=random_prompt(length, n), max_tokens=2, ignore_eos=True)
        for n, length in enumerate(lengths)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines) + "\n")
    plants.turn_on("hold-step-from-50")
    with job(tiny("llama"), tmp_path, "--max-num-seqs", 1, env=plants.env) as command:
        plants.reached("step")
        wait_until(lambda: (tmp_path / "out.jsonl").read_bytes().count(b"\n") == 70)
        command.process.send_signal(signal.SIGTERM)
        assert command.process.wait(30) == 130
    before, whole = results(tmp_path), (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(whole[:-20])
    with job(tiny("llama"), tmp_path) as command:
        assert command.process.wait(60) == 0
    after = results(tmp_path)
    assert [one["custom_id"] for one in after] == [f"r{n}" for n in range(len(lengths))]
    assert after[:69] == before[:69]
    assert after[69]["response"]["body"]["choices"] == before[69]["response"]["body"]["choices"]


def test_a_line_that_kills_its_worker_fails_alone_and_a_pipe_is_read(tiny, tmp_path, plants):
    plants.clear()
    plants.turn_on("poison")
    os.mkfifo(tmp_path / "in.jsonl")
    with job(tiny("llama"), tmp_path, env=plants.env) as command:
        (tmp_path / "in.jsonl").write_text("\n".join(request("", prompt=one) for one in (KILLING_PROMPT, "a", "a")))
        assert command.process.wait(120) == 0
    killing, first, second = (one["response"] for one in results(tmp_path))
    assert (killing["status_code"], first["status_code"]) == (500, 200)
    assert first["body"]["choices"] != second["body"]["choices"]
    with job(tiny("llama"), tmp_path, "--quantization", "int8") as command:
        (tmp_path / "in.jsonl").write_text(request("", prompt=KILLING_PROMPT))
        assert (command.process.wait(30), "line 1 of" in command.log) == (1, True)


def test_no_other_file_is_gone_on_with_or_overwritten(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def refusal(model="m", output=target):
        contents = output.read_bytes()
        with pytest.raises(StartupError) as caught, BatchFiles.open(source, output, model):
            pass
        assert output.read_bytes() == contents
        return str(caught.value)

    source.write_text(request("a", prompt="one"))
    with BatchFiles.open(source, target, "m") as files:
        files.write(Result(next(iter(files)).id, "a", None))
        assert "another job" in refusal()
    with BatchFiles.open(source, target, "m") as files:
        assert files.is_finished
    assert "line 1 of" in refusal("another model")
    assert "is the input too" in refusal(output=source)
    source.write_text(request("a", prompt="two"))
    assert "is not the result of this input" in refusal()
    target.write_text("notes without an end of line")
    assert "line 1 of" in refusal()
    source.write_text(request("a", prompt="one"), "utf-16")
    assert "save it as UTF-8" in refusal()
    source.unlink()
    assert "No such file" in refusal()

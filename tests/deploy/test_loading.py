"""Loading takes little memory beside the packed weights, and says how far it is."""

import contextlib
import logging
import os
import threading
import tracemalloc
from types import SimpleNamespace

import pytest

from baton import StartupError
from baton.backends import pieces
from baton.backends.choose import choose_backend
from baton.backends.layout import WeightLayout
from baton.deploy import progress
from baton.models.loader import load_model
from support.checkpoints import edit_json
from support.hollow import write_hollow_weights

NATIVE = choose_backend("cpu", "native")


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "gemma4"])
def test_the_size_of_the_pieces_changes_neither_the_weights_nor_their_digest(tiny, monkeypatch, name, quantization):
    model, results = load_model(str(tiny(name)), quantization=quantization), set()
    for values in (1 << 30, 1500):
        monkeypatch.setattr(pieces, "PIECE_VALUES", values)
        memory, digest = NATIVE.layout(model.graph, threads=2).store(model.weights)
        results.add((memory.bytes.tobytes(), digest))
    assert len(results) == 1
    assert quantization or WeightLayout(model.graph).store(model.weights)[1] == digest


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_large_tensors_are_never_in_memory_whole(copy_of, monkeypatch, quantization):
    """A table and two fused tensors of experts, each of 12 MiB or more, read in pieces of 128 KiB."""
    sizes = {"vocab_size": 1 << 16, "num_local_experts": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    edit_json((folder := copy_of("granitemoe")) / "config.json", tie_word_embeddings=True, **sizes)
    write_hollow_weights(folder)
    monkeypatch.setattr(pieces, "PIECE_VALUES", 1 << 16)
    model, told = load_model(str(folder), quantization=quantization), []
    layout = NATIVE.layout(model.graph)
    tracemalloc.start()
    try:
        layout.store(model.weights, told.append)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 << 20
    assert told == sorted(told) and told[-1] == pytest.approx(layout.total_bytes, rel=1e-3)


def test_a_file_that_is_cut_short_while_it_loads_is_named_and_leaves_no_reader(copy_of):
    model, threads = load_model(str(folder := copy_of("llama"))), threading.active_count()
    os.truncate(folder / "model.safetensors", 200_000)
    with pytest.raises(StartupError, match=r"model\.safetensors changed or became unreadable"):
        NATIVE.layout(model.graph).store(model.weights)
    assert threading.active_count() == threads


def load_slowly(monkeypatch, duration_s):
    clock = SimpleNamespace(now_s=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    with progress.loading_progress(1000 << 20) as show:
        for done in range(1, 1001):
            clock.now_s = duration_s * done / 1000
            show(done << 20)


@pytest.mark.parametrize(("duration_s", "lines"), [(2, 0), (20, 4), (3600, 20)])
def test_a_log_gets_a_few_lines_and_none_for_a_quick_load(monkeypatch, caplog, capfd, duration_s, lines):
    monkeypatch.setattr(logging.getLogger("baton"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("baton"), "propagate", False)
    with caplog.at_level(logging.INFO, "baton"):
        load_slowly(monkeypatch, duration_s)
    assert len(caplog.messages) == lines and capfd.readouterr() == ("", "")
    assert duration_s != 20 or caplog.messages[0] == "loading the weights: 150.0 MiB of 1,000.0 MiB (15%)"


@pytest.mark.parametrize(("duration_s", "is_shown"), [(2, False), (4, True)])
def test_a_terminal_gets_a_bar(monkeypatch, duration_s, is_shown):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with open(terminal, "w") as stderr, contextlib.redirect_stderr(stderr):
        load_slowly(monkeypatch, duration_s)
        print("ready", file=stderr, flush=True)
        shown = b""
        while b"ready" not in shown:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert b"of 1,000.0 MiB" in shown and b"75%" in shown if is_shown else shown == b"ready\r\n"

"""Models by name: revisions, and caches that other programs have half filled."""

import shutil
import subprocess
from types import SimpleNamespace

import huggingface_hub
import pytest

from baton import LLM, StartupError
from baton.backends.backend import Gpu
from baton.backends.torch.backend import TorchBackend
from baton.deploy import deployment, host
from baton.models.loader import load_model
from support.checkpoints import TEMPLATE, edit_json, write_checkpoint
from support.engines import BATON

MODEL = "some/model"


@pytest.fixture
def hub(hub, tiny):
    hub.publish(MODEL, tiny("llama"))
    return hub


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def cache_singly(*files):
    """As transformers does, which keeps no list of the model's files."""
    for name in files:
        huggingface_hub.hf_hub_download(MODEL, name)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    "lacking",
    ["tokenizer_config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"],
)
def test_a_file_that_the_cache_lacks_is_fetched_or_named(hub, tiny, copy_of, lacking, listed):
    edit_json((source := copy_of("llama")) / "tokenizer_config.json", remove=["chat_template"])
    (source / "chat_template.jinja").write_text(TEMPLATE)
    hub.publish(MODEL, source)
    if listed:
        (load_model(MODEL).source / lacking).unlink()
    else:
        cache_singly(*set(names(source)) - {lacking})
    hub.go_offline()
    if listed or lacking != "chat_template.jinja":
        with pytest.raises(StartupError, match=f"lacks {lacking}, which cannot be downloaded: HF_HUB_OFFLINE is set"):
            load_model(MODEL)
    else:
        assert lacking not in names(load_model(MODEL).source)
    hub.go_offline(False)
    # The cached commit is completed, and not replaced by a newer one.
    hub.publish(MODEL, tiny("gpt2"))
    assert (load_model(MODEL).source / lacking).read_bytes() == (source / lacking).read_bytes()
    hub.asked.clear()
    load_model(MODEL)
    assert not hub.asked


def test_a_cache_needs_no_file_that_the_model_lacks_or_does_not_use(hub, copy_of):
    ((source := copy_of("llama")) / "generation_config.json").unlink()
    used = names(source)
    for name in ("vocab.json", "merges.txt", "chat_template.json"):
        (source / name).write_text("unused")
    hub.publish(MODEL, source)
    cache_singly(*used)
    with pytest.raises(huggingface_hub.errors.RemoteEntryNotFoundError):
        cache_singly("generation_config.json")
    hub.asked.clear()
    assert (names(load_model(MODEL).source), hub.asked) == (used, [])


@pytest.mark.parametrize("form", ["shards", "shards with no index", "a stale index"])
def test_the_forms_of_weights(hub, tiny, tmp_path, form):
    source = write_checkpoint(tmp_path / "source", "llama", max_shard_size="300KB")
    if form == "shards with no index":
        (source / "model.safetensors.index.json").unlink()
    if form == "a stale index":
        write_checkpoint(source, "llama")
    expected = names(source)
    shutil.copy(tiny("llama") / "model.safetensors", source / "consolidated.safetensors")
    hub.publish(MODEL, source)
    assert names(load_model(MODEL).source) == expected


def test_an_adapter_is_refused_before_any_weights_are_fetched(hub, copy_of):
    ((source := copy_of("llama")) / "adapter_config.json").write_text("{}")
    hub.publish("with/base", source)
    hub.publish("only/adapter", shutil.copytree(source, source.with_name("b"), ignore=lambda *_: ["config.json"]))
    for model in ("with/base", "only/adapter"):
        with pytest.raises(StartupError, match=f"{model} holds an adapter"):
            load_model(model)
    assert not any("safetensors" in path for path in hub.asked)


def publish_large(hub, copy_of, **changes):
    """By its config, its embedding and its head are each 512 MiB of fp32."""
    edit_json((source := copy_of("llama")) / "config.json", vocab_size=2**27 // 96, **changes)
    hub.publish(MODEL, source)


def fetched_weights(hub):
    return any(path.endswith(".safetensors") for path in hub.fetched)


@pytest.mark.parametrize(
    ("free_mib", "options", "complaint"),
    [
        (1000, {}, r"needs 1.1 GiB of memory, but only 1,000.0 MiB .* would fit with --dtype bfloat16 \(515.\d MiB of"),
        (620, {}, r"It would fit with --dtype bfloat16 --quantization int8 \(4\d\d.\d MiB of weights"),
        (620, {"dtype": "float16"}, r"needs 643.\d MiB .* It would fit with --quantization int8"),
        (300, {}, "It would not fit even with --dtype bfloat16 --quantization int4"),
        (1200, {"decode": 2}, "or use fewer workers"),
        (1200, {"kv_cache_tokens": 10**6}, "lower --kv-cache-tokens"),
        (1200, {"max_model_len": 10**6}, "more than the model's 2048 tokens"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_its_download(
    hub, copy_of, monkeypatch, free_mib, options, complaint
):
    publish_large(hub, copy_of)
    hub.stated_bytes["model.safetensors"] = 1 << 30
    monkeypatch.setattr(host, "available_memory_bytes", lambda: free_mib << 20)
    with pytest.raises(StartupError, match=complaint):
        LLM(MODEL, **options)
    assert not fetched_weights(hub)


@pytest.mark.parametrize(
    ("changes", "file_mib", "options"),
    [
        ({}, 1024, {"dtype": "bfloat16"}),
        ({"tie_word_embeddings": True}, 1024, {}),
        ({"tie_word_embeddings": True}, 512, {"quantization": "int8", "decode": 3}),
        ({}, 512, {}),
        ({"dtype": "bfloat16"}, 4096, {}),
    ],
    ids=["halved", "tied", "quantized", "the config overstates its type", "the file has other towers"],
)
def test_a_model_that_fits_is_not_refused(hub, copy_of, monkeypatch, changes, file_mib, options):
    publish_large(hub, copy_of, **changes)
    hub.stated_bytes["model.safetensors"] = file_mib << 20
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 660 << 20)
    # The file is not what was stated, so that the test need not move so much.
    with pytest.raises(StartupError, match=r"(?i)consistency check|has shape"):
        LLM(MODEL, **options)
    assert fetched_weights(hub)


def test_a_model_too_large_for_the_gpu_is_refused_before_its_download(hub, copy_of, monkeypatch):
    publish_large(hub, copy_of, dtype="bfloat16")
    monkeypatch.setattr(deployment, "choose_backend", lambda *_: TorchBackend("triton", (Gpu(0, 2200 << 20),)))
    with pytest.raises(StartupError, match=r"needs \S+ GiB of GPU memory, but only 2.1 GiB .* fit with --device cpu"):
        LLM(MODEL)
    assert not fetched_weights(hub)


def test_the_disk_must_hold_the_shards_that_are_not_cached(hub, tmp_path, monkeypatch):
    hub.publish(MODEL, source := write_checkpoint(tmp_path / "source", "llama", max_shard_size="300KB"))
    first, *others = sorted(source.glob("*.safetensors"))
    free = SimpleNamespace(free=sum(shard.stat().st_size for shard in others))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    with pytest.raises(StartupError, match=r"needs 1.\d MiB of disk, but only .* is free in .*cache: .*HF_HUB_CACHE"):
        load_model(MODEL)
    assert not fetched_weights(hub)
    cache_singly(first.name)
    assert names(load_model(MODEL).source) == names(source)


@pytest.mark.parametrize(
    ("model", "revision", "cause"),
    [
        ("some/modle", None, "'some/modle' is neither a folder nor a model on the hub .* check the spelling"),
        ("mirrored/modle", None, "'mirrored/modle' is neither a folder nor a model on the hub .* check the spelling"),
        (MODEL, "v3", "some/model has no branch, tag or commit 'v3'"),
    ],
)
def test_a_mistyped_name(hub, model, revision, cause):
    with pytest.raises(StartupError, match=cause):
        load_model(model, revision=revision)


def test_a_revision(hub, tiny):
    hub.publish(MODEL, tiny("mamba2"), "v2.0")
    assert list(load_model(MODEL).graph.state_bytes) == ["full"]
    with LLM(MODEL, revision="v2.0") as llm:
        assert list(llm.status()["workers"][0]["pools"]) == ["state"]
    hub.go_offline()
    commit, _ = hub.models[MODEL]["v2.0"]
    for revision, kind in {None: "full", "v2.0": "state", commit: "state"}.items():
        assert list(load_model(MODEL, revision=revision).graph.state_bytes) == [kind]


@pytest.mark.parametrize(
    "command",
    [
        ["serve", MODEL, "--port", "0"],
        ["router", MODEL, "--port", "0"],
        ["worker", MODEL, "--router", "127.0.0.1:1"],
        ["plan", MODEL, "--rate", "1"],
    ],
    ids=lambda words: words[0],
)
def test_each_command_asks_for_the_revision(hub, command):
    result = subprocess.run([*BATON, *command, "--revision", "v3"], capture_output=True, text=True, env=hub.env)
    assert "no branch, tag or commit 'v3'" in result.stderr

"""The names that users' programs, scripts and dashboards rely on. More may come, but none of these may go."""

import dataclasses
import inspect
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

import baton
from baton.cli.main import command_parser
from baton.deploy.options import Options
from support.engines import Server

HTTP = """--host --port --api-key --admin-key --served-model-name --shutdown-timeout --sse-keep-alive-interval
    --allowed-origins --allowed-methods --allowed-headers --allow-credentials --api-server-count"""
LOG = "--log-format --enable-log-requests"
TARGETS = "--ttft-ms --itl-ms --gap-ms --json --plot --trace --requests --input-tokens --output-tokens"
STEPS = """--revision --dtype --quantization --device --threads --max-model-len --max-num-seqs --max-num-batched-tokens
    --target-itl-ms --block-size --kv-cache-tokens --state-slots --enable-prefix-caching --max-local-prefill
    --kv-cache-dtype --tensor-parallel-size"""
WORKER = f"{STEPS} --tokenizer --backend --speculative-tokens --transport --lease-seconds --cancel --same-bits"
WORKER += " --enable-lora --lora-modules --gpu-memory-utilization --cache-dir --cache-dir-gb"
FRONT = "--chat-template --seed --generation-config --override-generation-config --auto-roles --target-ttft-ms"
ENGINE = f"{WORKER} --prefill --decode --prefill-args --decode-args {FRONT} --max-waiting"
NEGATED = "--no-enable-prefix-caching --no-same-bits"
FLAGS = {
    "": "--version",
    "serve": f"{HTTP} {LOG} {ENGINE} {NEGATED} --ray --config --max-prefill --max-decode --scale-down-seconds",
    "run-batch": f"{LOG} {WORKER} {FRONT} --prefill --decode --config --served-model-name",
    "router": f"{HTTP} {LOG} --revision --tokenizer {FRONT} --max-model-len --max-waiting --lease-seconds --config",
    "worker": f"{LOG} {WORKER} {NEGATED} --router --role --name --host --port --health-port --config",
    "chat": "--api-key --system --temperature --max-tokens",
    "status": "--api-key --watch --json",
    "role": "--api-key --admin-key",
    "drain": "--api-key --admin-key --undo",
    "bench": f"{TARGETS} --api-key --workloads --rates --model --tokenizer --revision --label --compare",
    "plan": f"""{TARGETS} {STEPS} --no-enable-prefix-caching --workers --rate --tflops --memory-gb-per-s --memory-gib
        --link-gb-per-s --all --gpus --gpu-type --gpus-per-host --rank-link-gb-per-s --rank-link-latency-us""",
}
FIELDS = {
    "SamplingParams": """max_tokens min_tokens temperature top_p top_k min_p repetition_penalty presence_penalty
        frequency_penalty logit_bias seed stop stop_token_ids ignore_eos logprobs echo json_schema regex choice
        cache_salt allowed_token_ids bad_words thinking_token_budget truncate_prompt_tokens truncation_side
        skip_special_tokens include_stop_str_in_output n prompt_logprobs""",
    "Completion": """text token_ids finish_reason prompt_token_ids cached_tokens logprobs top_logprobs reasoning
        tool_calls outputs prompt prompt_logprobs request_id finished""",
}
# Those that may be given by position, in order, and then the others.
ARGUMENTS = {
    "__init__": ("model prefill decode", "options"),
    "generate": ("prompts params", "sampling_params lora_request use_tqdm overrides"),
    "chat": (
        "messages params",
        """tools tool_choice chat_template_kwargs add_generation_prompt continue_final_message
        sampling_params lora_request use_tqdm overrides""",
    ),
    "get_tokenizer": ("", ""),
    "pause": ("mode", ""),
    "resume": ("", ""),
    "reset_prefix_cache": ("", ""),
    "update_weights_from_disk": ("model_path", ""),
    "load_lora_adapter": ("lora_name lora_path", "load_inplace"),
    "unload_lora_adapter": ("lora_name", ""),
    "status": ("", ""),
    "close": ("", ""),
}
ROUTES = {
    "GET": "/ /health /status /metrics /get_load /openapi.json /v1/models /v1/models/m /is_paused",
    "POST": """/v1/completions /v1/chat/completions /v1/responses /v1/messages /v1/messages/count_tokens /tokenize
        /detokenize /v1/completions/render /v1/chat/completions/render /inference/v1/generate /generate/
        /update_weights_from_disk /update_weights /v1/load_lora_adapter /load_lora_adapter /v1/unload_lora_adapter""",
    "PATCH": "/workers/both-0",
}
WORKER_STATUS = """id role host hardware pid kernels restarts state running waiting pools page_tokens transports
    counters routers ranks stored_cache"""
RANK_STATUS = "rank pid device threads numa_node weight_bytes pool_bytes"
COUNTERS = """prefill_tokens generated_tokens drafted_tokens accepted_tokens handoffs_in handoffs_out handoff_bytes
    handoffs_failed leases_expired preemptions cancellations memory_hit_tokens disk_hit_tokens"""
STORED_CACHE = "folder scope state used_bytes limit_bytes pending_bytes read_bytes written_bytes evictions errors"
# By their labels besides model_name.
METRICS = {
    "": """vllm:num_requests_running vllm:num_requests_waiting vllm:kv_cache_usage_perc vllm:prompt_tokens_total
        vllm:generation_tokens_total vllm:prefix_cache_queries_total vllm:prefix_cache_hits_total""",
    "le": """vllm:time_to_first_token_seconds_bucket vllm:inter_token_latency_seconds_bucket
        vllm:e2e_request_latency_seconds_bucket vllm:request_queue_time_seconds_bucket
        vllm:request_prefill_time_seconds_bucket vllm:request_decode_time_seconds_bucket
        baton:handoff_seconds_bucket""",
    "worker": """vllm:num_preemptions_total vllm:spec_decode_num_draft_tokens_total
        vllm:spec_decode_num_accepted_tokens_total baton:handoffs_in_total baton:handoffs_out_total
        baton:handoffs_failed_total baton:handoff_bytes_total baton:prefill_tokens_total baton:leases
        baton:leases_expired_total baton:stored_cache_used_bytes baton:stored_cache_limit_bytes
        baton:stored_cache_pending_bytes baton:stored_cache_read_bytes_total baton:stored_cache_written_bytes_total
        baton:stored_cache_evictions_total baton:stored_cache_errors_total""",
    "worker tier": "baton:prefix_cache_hits_total",
    "finished_reason": "vllm:request_success_total",
    "block_size num_gpu_blocks": "vllm:cache_config_info",
    "phase": "baton:cancellations_total",
    "worker kind state": "baton:pool_units",
    "role": "baton:workers_needed",
    "worker role": "baton:worker_ready",
}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with Server(tiny("granite"), "--cache-dir", tmp_path_factory.mktemp("stored")) as server:
        yield server


def gone(promised, present):
    return set(promised.split()) - set(present)


def field_names(kind):
    return [field.name for field in dataclasses.fields(kind)]


def test_python_names():
    errors = "StartupError InvalidRequestError GenerationError"
    assert set(baton.__all__) == {"LLM", "LoRARequest", *FIELDS, "BatonError", *errors.split()}
    assert all(hasattr(baton, name) for name in baton.__all__)
    assert all(issubclass(getattr(baton, name), baton.BatonError) for name in errors.split())
    for name, fields in FIELDS.items():
        assert not gone(fields, field_names(getattr(baton, name)))
    assert not gone(ENGINE.replace("--", "").replace("-", "_"), field_names(Options))


@pytest.mark.parametrize("method", ARGUMENTS)
def test_arguments(method):
    (positional, others), parameters = ARGUMENTS[method], inspect.signature(getattr(baton.LLM, method)).parameters
    by_position = [name for name, one in parameters.items() if one.kind == one.POSITIONAL_OR_KEYWORD][1:]
    assert by_position[: len(positional.split())] == positional.split()
    assert not gone(others, parameters)


@pytest.mark.parametrize("command", FLAGS)
def test_commands_and_flags(command, capsys):
    with pytest.raises(SystemExit):
        command_parser().parse_args([*command.split(), "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert not gone(FLAGS[command], re.findall(r"--[\w-]+", usage))


@pytest.mark.parametrize("method", ROUTES)
def test_routes(server, method):
    statuses = {path: server.http.request(method, path, json={}).status_code for path in ROUTES[method].split()}
    assert statuses == dict.fromkeys(statuses, 200 if method == "GET" else 400)


def test_routes_without_a_body(server):
    assert [server.http.post(path).status_code for path in ("/pause", "/reset_prefix_cache", "/resume")] == [200] * 3


def test_no_other_site_may_call_by_default(server):
    assert "Access-Control-Allow-Origin" not in server.http.get("/health", headers={"Origin": "null"}).headers


def test_status(server):
    (worker,) = (status := server.status())["workers"]
    assert not gone("model requests same_answer paused weights adapters", status)
    assert not gone("prefill decode", status["workers_needed"])
    assert not gone("id pid state requests restarts", status["fronts"][0])
    assert not gone(WORKER_STATUS, worker) and not gone(RANK_STATUS, worker["ranks"][0])
    assert not gone(STORED_CACHE, worker["stored_cache"])
    assert not gone(COUNTERS, worker["counters"])
    for kind in ("full", "state"):
        assert not gone("total used cached peak", worker["pools"][kind])


def test_metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    labels_of = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    promised = {name: {"model_name", *labels.split()} for labels, names in METRICS.items() for name in names.split()}
    assert {name: labels_of.get(name) for name in promised} == promised

"""What a step costs with experts, latent attention, shared keys and values, and DeltaNet."""

import json

import numpy as np
import pytest
from msgspec.structs import replace
from random_quantized import LAYOUTS, in_layout

from baton.backends.choose import choose_backend
from baton.backends.executor import Capacity
from baton.backends.graph import Route
from baton.core.experts import Sparsity
from baton.core.request import Request
from baton.models.loader import load_model
from baton.plan.blanks import blank_weights
from baton.plan.calibration import _plan
from baton.plan.costs import Work, attending_of, weight_bytes_read
from baton.plan.estimates import BANDWIDTH_SHARE, FLOPS_SHARE, stated_costs
from baton.plan.fleet import Fleet
from baton.runner.runner import run_body
from support.checkpoints import CONFIGS, VOCAB_SIZE
from support.fleets import CONFIG, HARDWARE

FLOPS, BYTES_PER_S = 1e15, 3e12
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


@pytest.fixture
def graph_of(tiny, tmp_path):
    def build(name=None, quantization=None, **fields):
        config = json.loads((tiny(name) / "config.json").read_text()) if name else {}
        (tmp_path / "config.json").write_text(json.dumps(config | fields))
        return load_model(str(tmp_path), quantization=quantization, weights=False).graph

    return build


def reached_costs(graph):
    return stated_costs(graph, FLOPS / FLOPS_SHARE, BYTES_PER_S / BANDWIDTH_SHARE)


def test_a_step_reads_the_experts_that_its_rows_choose_and_computes_each_rows_own(graph_of):
    costs = reached_costs(graph_of(**QWEN3_30B_A3B))
    # Values in the layers: attention and the routers, and all experts.
    shared, experts = 48 * 2048 * (2 * 4096 + 2 * 512 + 128), 48 * 128 * 3 * 2048 * 768
    step_s = [costs.seconds(Work(rows, 0, 0, 0, 0)) - 0.0005 for rows in (1, 2, 256, 32_768)]
    assert step_s[:3] == pytest.approx(
        [2 * (shared + experts * share) / BYTES_PER_S for share in (1 / 16, 31 / 256, 1)], rel=0.001
    )
    assert step_s[3] == pytest.approx(2 * 32_768 * (shared + experts / 16) / FLOPS, rel=0.001)


def test_a_table_that_is_only_looked_up_is_not_read(graph_of):
    tied, untied = (graph_of("llama", tie_word_embeddings=tied) for tied in (True, False))
    assert weight_bytes_read(tied) == weight_bytes_read(untied)


def test_layers_that_share_keys_and_values_still_read_them(graph_of):
    sharing, storing = graph_of("gemma4"), graph_of("gemma4", num_kv_shared_layers=0)
    assert sum(sharing.state_bytes.values()) < sum(storing.state_bytes.values())
    assert attending_of(sharing) == attending_of(storing)


@pytest.mark.parametrize(("heads", "is_bound_by_reading"), [(16, True), (256, False)])
def test_a_latent_is_read_once_and_multiplied_for_each_head(graph_of, heads, is_bound_by_reading):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "num_hidden_layers": 1}
    costs = reached_costs(graph_of("deepseek_v3", num_attention_heads=heads, num_key_value_heads=heads, **sizes))
    ((_, read_bytes, multiply_adds),) = costs.attending
    assert (read_bytes, multiply_adds) == (2 * 576, heads * (576 + 512))
    pair_s = read_bytes / BYTES_PER_S if is_bound_by_reading else 2 * multiply_adds / FLOPS
    assert read_bytes * costs.read_byte_s == pytest.approx(pair_s)


def test_the_delta_rule_is_work_beside_the_matrices(graph_of):
    graph, rows = graph_of("qwen3_5"), 32_768
    matrices = sum(product.multiply_adds for product in graph.products(graph.body))
    fields = CONFIGS["qwen3_5"][1]
    values = fields["linear_num_value_heads"] * fields["linear_value_head_dim"] * fields["linear_key_head_dim"]
    layers = sum(type(op).__name__ == "DeltaRule" for op in graph.body)
    step_s = reached_costs(graph).seconds(Work(rows, 0, 0, 0, 0)) - 0.0005
    assert step_s == pytest.approx(2 * rows * (matrices + 4 * layers * values) / FLOPS)


@pytest.mark.parametrize(("sparsity", "reads"), [(Sparsity(), 1), (Sparsity(0.5, 2), 1.875)])
def test_workers_on_one_host_share_the_bandwidth_for_the_experts_that_they_read(sparsity, reads):
    hardware = HARDWARE._replace(weight_bytes=10**9, shared_bytes_per_s=10**9)
    fleet = Fleet([("both", replace(CONFIG, sparsity=sparsity))], hardware)
    fleet.submit(Request([2] * 4, 4, 5))
    assert fleet.run()[0].first == pytest.approx(reads, abs=0.001)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("name", ["granitemoe", "gemma4-experts", "gpt_oss", "deepseek_v3", "qwen3_5_moe"])
def test_calibration_spreads_rows_over_the_experts(graph_of, name, quantization):
    assert_rows_spread(graph_of(name, quantization))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_calibration_spreads_them_in_any_stored_layout(graph_of, layout):
    assert_rows_spread(in_layout(graph_of("granitemoe"), layout))


def assert_rows_spread(graph, rows=48):
    backend = choose_backend("cpu", "native")
    weights, kinds_of_token = blank_weights(graph, backend.layout(graph))
    last, route = [(index, op) for index, op in enumerate(graph.body) if isinstance(op, Route)][-1]
    ends, spec = dict.fromkeys(["hidden", "selected", "logits"], route.out), graph.state_spec(16)
    until_routed = replace(graph, body=graph.body[: last + 1], head=[], **ends)
    capacity = Capacity(rows, 1, rows, 16, dict.fromkeys(spec.unit_bytes, 4), VOCAB_SIZE)
    executor = backend.start(until_routed, weights, capacity, "cpu", 1)
    run_body(executor, _plan(spec, kinds_of_token, 1, 0, rows, 0))
    choices = executor.logits(range(rows))[:, : route.out.width // 2]
    assert len(np.unique(choices.view(np.int32))) > 0.7 * route.logits.width

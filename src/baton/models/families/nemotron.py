"""Nemotron-H and Nemotron 3: each layer is only Mamba2, attention without a rope, an MLP or experts."""

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import Block, ModelBlocks
from baton.models.blocks.experts import Experts, Routing
from baton.models.blocks.mlp import Mlp
from baton.models.blocks.recurrent import Mamba
from baton.models.families.mamba2 import mixer_model

# The letter of each kind of layer in `hybrid_override_pattern`, by its names in `layers_block_type`.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_OLDER_NAMES = {
    "layers_block_type": "layer_types",
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "time_step_limit": "mamba_dt_limit",
}


def nemotron_h(blocks: ModelBlocks) -> Rows:
    blocks.configure(blocks.config.aliased(**_OLDER_NAMES))
    config = blocks.defaults(num_key_value_heads=8, head_dim=128, num_experts_per_tok=2, max_position_embeddings=4096)
    config.refuse("attention_bias", "sliding_window")
    blocks.epsilon = config.positive("layer_norm_epsilon", 1e-5)
    mamba = Mamba(
        "mixer",
        heads=config.size("mamba_num_heads", 128),
        head_dim=config.size("mamba_head_dim", 64),
        groups=config.size("n_groups", 8),
        state_size=config.size("ssm_state_size", 128),
        conv_taps=config.size("conv_kernel", 4),
        conv_bias=config.get("use_conv_bias", bool, True),
        projection_bias=config.get("use_bias", bool, False),
        activation_field="mamba_hidden_act",
    )
    attention = Attention(Heads.of(config), rope="none", name="mixer")
    mixers: dict[str, Block] = {"M": mamba, "*": attention, "-": _dense, "E": _experts}
    if types := config.optional("layers_block_type", list[str]):
        pattern = "".join(_LETTERS[kind] for kind in blocks.layer_types(types, list(_LETTERS), "layers_block_type"))
    else:
        pattern = config.get("hybrid_override_pattern", str)
    if unknown := sorted(set(pattern) - mixers.keys()):
        raise config.error(f"hybrid_override_pattern has {unknown[0]!r}; supported are {', '.join(mixers)}")
    layers = config.replacing(num_hidden_layers=len(pattern)).layer_count()
    return mixer_model(blocks, [mixers[pattern[index]] for index in range(layers)])


def _mlp(blocks: ModelBlocks, width_field: str, name: str) -> Mlp:
    activation, bias = blocks.activation("mlp_hidden_act", "relu2"), blocks.config.get("mlp_bias", bool, False)
    return Mlp(blocks.config.size(width_field), activation, bias, gated=False, name=name, input_names=("up_proj",))


def _dense(blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
    return _mlp(blocks, "intermediate_size", "mixer")(blocks, x, layer, add_to)


def _experts(blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
    config, name = blocks.config, f"{layer}.mixer"
    routing, width = Routing.grouped(config), config.size("moe_intermediate_size")
    shared = _mlp(blocks, "moe_shared_expert_intermediate_size", "mixer.shared_experts")
    experts = Experts(routing, width, shared.activation, gated=False, shared=shared, name="mixer")
    if config.fields.get("moe_latent_size") is None:
        return experts(blocks, x, layer, add_to)
    router = blocks.checkpoint.weight(f"{name}.gate.weight", routing.experts, x.width)
    routes = routing.choose(blocks, blocks.graph.linear(x, router, as_stored=True), name)
    narrow = blocks.project(x, {f"{name}.fc1_latent_proj": config.size("moe_latent_size")}, shared.bias)
    mixed = experts.mix(blocks, narrow, name, routes, None)
    out = blocks.project(mixed, {f"{name}.fc2_latent_proj": x.width}, shared.bias, add_to=add_to)
    return shared(blocks, x, layer, out)

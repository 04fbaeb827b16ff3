"""The model types that cgen's own decoder runs, as their differences from Llama.

A row of `FAMILIES` holds what a config does not say. Multipliers, windows, rotations and the types of the layers are
read from the config, under the names that transformers gives them.
"""

from typing import Any, NamedTuple

from cgen.checkpoint import Checkpoint
from cgen.model.hf.recurrence import STATE_LAYERS, blank_recurrence, projection_sizes, recurrence_misfit, setting
from cgen_kernels.types import Rule

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")  # the others change with each token
GELU = "gelu_pytorch_tanh"


class Family(NamedTuple):
    """Names are those within a layer, and the defaults are Llama's."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_output: str = "o_proj"
    head_norms: tuple[str, ...] = ()  # of queries and keys
    gate_and_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")  # before the mixer and the MLP
    output_norms: tuple[str | None, str | None] = (None, None)  # after them
    last_norm: str = "norm"
    recurrent: tuple[str, Rule] | None = None  # the module in the layers that have no attention
    norm_offset: float = 0  # added to each stored weight of a norm
    scales_embedding: bool = False  # by the root of its width
    gates_attention: bool = False
    has_caps: bool = False  # whether it follows the config's caps on scores and logits
    rotates_in_part: bool = False  # whether it follows `partial_rotary_factor`


_HEAD_NORMS = "q_norm", "k_norm"
_GEMMA = Family(
    norms=("input_layernorm", "pre_feedforward_layernorm"),
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    norm_offset=1,
    scales_embedding=True,
)
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "smollm3", "granite"), Family()),
    "qwen3": Family(head_norms=_HEAD_NORMS),
    "phi3": Family(qkv=("qkv_proj",), gate_and_up=("mlp.gate_up_proj",), rotates_in_part=True),
    "gemma2": _GEMMA._replace(has_caps=True),
    "gemma3_text": _GEMMA._replace(head_norms=_HEAD_NORMS),
    "granitemoehybrid": Family(
        gate_and_up=("shared_mlp.input_linear",), down="shared_mlp.output_linear", recurrent=("mamba", Rule.MAMBA)
    ),
    "qwen3_5_text": Family(
        head_norms=_HEAD_NORMS,
        recurrent=("linear_attn", Rule.DELTA),
        norm_offset=1,
        gates_attention=True,
        rotates_in_part=True,
    ),
    "lfm2": Family(
        attention_output="out_proj",
        head_norms=("q_layernorm", "k_layernorm"),
        gate_and_up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
        norms=("operator_norm", "ffn_norm"),
        last_norm="embedding_norm",
        recurrent=("conv", Rule.CONVOLUTION),
    ),
}


class Linears(NamedTuple):
    """The linear layers of one sublayer, by their names within a layer."""

    expand: dict[str, int]  # each with its number of channels
    project: str
    num_inner: int  # the inputs of `project`


class Layout:
    """Which linear layers a config of one of the `FAMILIES` implies."""

    def __init__(self, config: Any) -> None:
        self.config, self.family = config, FAMILIES[config.model_type]
        family, size = self.family, head_dim(config)
        self.kinds = layer_kinds(config)
        queries, keys, inner = config.num_attention_heads * size, config.num_key_value_heads * size, _mlp_width(config)
        qkv = _share([f"self_attn.{name}" for name in family.qkv], queries * (1 + family.gates_attention), keys, keys)
        self.mixers = dict.fromkeys(self.kinds, Linears(qkv, f"self_attn.{family.attention_output}", queries))
        for kind in self.mixers.keys() & STATE_LAYERS:
            assert family.recurrent
            module, blank = family.recurrent[0], blank_recurrence(config, family.recurrent[1])
            expand = {f"{module}.{name}": count for name, count in projection_sizes(blank).items()}
            self.mixers[kind] = Linears(expand, f"{module}.out_proj", blank.num_outputs)
        self.mlp = Linears(_share(list(family.gate_and_up), inner, inner), family.down, inner)

    @property
    def num_weights(self) -> int:
        """In the linear layers."""
        sublayers = (each for kind in self.kinds for each in (self.mixers[kind], self.mlp))
        return int(self.config.hidden_size * sum(sum(each.expand.values()) + each.num_inner for each in sublayers))


def misfit(checkpoint: Checkpoint) -> str | None:
    """What cgen's own decoder would compute wrongly, if anything."""
    config = checkpoint.config
    if not (family := FAMILIES.get(config.model_type)):
        return f"the fused path does not know model_type {config.model_type!r}"
    kinds = set(layer_kinds(config))
    known_kinds = ("full_attention", "sliding_attention", "attention", *(STATE_LAYERS if family.recurrent else ()))
    ropes = [rope_settings(config, kind) for kind in kinds]
    settings = [
        ("hidden_act", activation(config), ("silu", "swish", GELU)),
        ("is_causal", getattr(config, "is_causal", True), (True,)),
        *(("layer_types", kind, known_kinds) for kind in kinds),
        *(("rope_type", rope.get("rope_type", "default"), ROPE_TYPES) for rope in ropes),
        *(
            ("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
            for rope in ropes
            if not family.rotates_in_part
        ),
        *(
            (name, setting(config, name, default=0), (0,))
            for name in (
                "num_local_experts",
                "use_bidirectional_attention",
                *["final_logit_softcapping"] * (not family.has_caps),
            )
        ),
    ]
    for name, value, supported in settings:
        if value not in supported:
            return f"the fused path does not know {name} {value!r}"
    if kinds.issubset(STATE_LAYERS):
        return "it has no attention"
    return (
        recurrence_misfit(config, family.recurrent[1])
        if family.recurrent and kinds.intersection(STATE_LAYERS)
        else None
    )


def activation(config: Any) -> str:
    return setting(config, "hidden_activation", "hidden_act", default="silu")


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def layer_kinds(config: Any) -> list[str]:
    kind = "sliding_attention" if setting(config, "sliding_window") else "full_attention"
    return list(setting(config, "layer_types") or [kind] * config.num_hidden_layers)[: config.num_hidden_layers]


def rope_settings(config: Any, kind: str) -> dict[str, Any]:
    """A config may have them for each kind of layer."""
    settings = config.rope_parameters or {}
    return settings.get(kind, settings)


def _mlp_width(config: Any) -> int:
    width = setting(config, "shared_intermediate_size", "intermediate_size")
    if setting(config, "block_auto_adjust_ff_dim"):  # the width of an MLP without a gate, as in Llama's first code
        width = 2 * width // 3
        if factor := config.block_ffn_dim_multiplier:
            width = -(-int(factor * width) // config.block_multiple_of) * config.block_multiple_of
    return width


def _share(names: list[str], *counts: int) -> dict[str, int]:
    """A checkpoint stores the parts apart, or all in one layer."""
    return dict(zip(names, counts if len(names) > 1 else [sum(counts)], strict=True))

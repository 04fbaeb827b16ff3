"""A checkpoint's text model as transformers defines it, without weights, and the part that each module plays."""

import copy
import enum
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from cgen.checkpoint import Checkpoint
from cgen.errors import ModelError

# transformers has an interface for experts, and this class alone of those that people run does not follow it.
LLAMA4_EXPERTS = "Llama4TextExperts"
_TIME_STEP = "dt_proj"  # of a state-space layer: small, and the recurrence compounds its errors


class Role(enum.Enum):
    TABLE = enum.auto()  # an embedding, in its stored type
    HEAD = enum.auto()  # in its stored type
    LINEAR = enum.auto()  # FP8
    EXPERTS = enum.auto()  # FP8
    EXACT = enum.auto()  # fp32: a router, a time step, or a matrix whose class has its own arithmetic


def skeleton(checkpoint: Checkpoint) -> Any:
    """A `...ForCausalLM` on the meta device, in fp32 and with a config of its own."""
    config = checkpoint.config
    if cause := _refusal(checkpoint):
        raise ModelError(f"{checkpoint.name}: model_type {checkpoint.outer_config.model_type!r} {cause}")
    with checkpoint.reading("config.json"), torch.device("meta"):
        # Only the eager attention follows every setting, such as a cap on the scores.
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    return model.eval().requires_grad_(False)


def roles(model: Any) -> dict[str, Role]:
    """The modules that hold matrices, by name. This alone decides what is quantized, on load and on disk."""
    found: dict[str, Role] = {}
    head = model.get_output_embeddings()
    for name, module in model.named_modules(remove_duplicate=False):
        weight = module._parameters.get("weight")
        if _are_experts(module):
            found[name] = Role.EXPERTS
        elif weight is None or weight.ndim != 2 or found.get(name.rpartition(".")[0]) is Role.EXPERTS:
            continue
        elif isinstance(module, nn.Embedding):
            found[name] = Role.TABLE
        elif type(module) not in (nn.Linear, Conv1D) or name.endswith(_TIME_STEP) or _routes(model, name):
            found[name] = Role.EXACT
        else:
            found[name] = Role.HEAD if module is head else Role.LINEAR
    return found


def count_bytes(model: Any, linear_size: int, table_size: int) -> int:
    """What a skeleton's weights take once loaded, from the bytes that one number takes in each role."""
    sizes = {Role.LINEAR: linear_size, Role.EXPERTS: linear_size, Role.TABLE: table_size, Role.HEAD: table_size}
    by_module = {name: sizes.get(role) for name, role in roles(model).items()}
    return sum(
        tensor.numel() * (by_module.get(key.rpartition(".")[0]) or tensor.itemsize)
        for key, tensor in model.named_parameters()
    )


def expert_fields(experts: nn.Module) -> tuple[str, str]:
    """What a module of experts calls its two stacks of matrices."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def _are_experts(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") or type(module).__name__ == LLAMA4_EXPERTS


def _routes(model: nn.Module, name: str) -> bool:
    parent = model.get_submodule(name.rpartition(".")[0])
    return "router" in name or any(key == "experts" for key, _ in parent.named_children())


def _refusal(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    if checkpoint.outer_config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "needs an encoder; cgen runs causal language models only"
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "is not supported: transformers has no causal language model for it"
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    sees_ahead = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_encoder or sees_ahead or getattr(config, "is_causal", None) is False:
        return "attends in both directions; cgen runs causal language models only"
    if config.model_type == "rwkv":
        return "changes its weights as it runs, which cgen's packed weights cannot follow"
    if config.model_type == "minimax_m2" and "partial_rotary_factor" not in config.rope_parameters:
        width = getattr(config, "rotary_dim", None)  # later versions turn this into the factor
        if width not in (None, config.head_dim):
            return "has a rotary_dim, which this version of transformers ignores; install transformers 5.18 or later"
    return None

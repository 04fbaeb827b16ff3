"""Every private name of transformers that cgen uses. Look here first when a new version breaks something."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import _default_apply_gate


def can_change_attention(model: Any) -> bool:
    return model._can_set_attn_implementation()


def can_use_sdpa(model: Any) -> bool:
    return model._supports_sdpa and can_change_attention(model)


def attention_in_use(model: Any) -> str:
    return model.config._attn_implementation


def takes_dynamic_cache(model: Any) -> bool:
    """The others make their own."""
    return model._supports_default_dynamic_cache()


def unused_tensors(model: Any) -> list[str]:
    """Patterns for what checkpoints hold and the model does not read."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def initialize_buffers(model: Any) -> None:
    """Have the model compute its buffers, and spend no time on its parameters."""
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()


def has_plain_gate(experts: Any) -> bool:
    return _gate(experts) is _default_apply_gate


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    return _gate(experts)(experts, gate_and_up)


def apply_last_norm(experts: Any, results: Tensor, choices: Tensor) -> Tensor:
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(results, choices.flatten()) if has_norm else results


def _gate(experts: Any) -> Any:
    return getattr(type(experts), "_apply_gate", _default_apply_gate)

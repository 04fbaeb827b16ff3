"""A tiny random model of each family, saved as transformers saves it."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

WINDOW = 8
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048, "initializer_range": 0.2}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
_ROUTED |= {"n_group": 2, "topk_group": 1}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT_MIXTURE = _ROUTED | _LATENT | {"num_key_value_heads": 4, "head_dim": 8}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_MIXTURE = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "layer_types": ["mamba", "attention"]}
_NEMOTRON = {"layers_block_type": ["mamba", "attention", "mlp"], "num_hidden_layers": 3, "chunk_size": 16}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
_PER_LAYER = {"hidden_size_per_layer_input": 16, "global_head_dim": 32}
_TEXT = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": _SLIDING,
    "gemma3_text": _SLIDING,
    "gemma4_text": _SLIDING | _PER_LAYER,
    "phi3": {"sliding_window": WINDOW, "original_max_position_embeddings": 2048},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0, "rms_norm_eps": 0.01},
    "smollm3": {"no_rope_layers": [1, 0]},
    "nemotron_h": _NEMOTRON,
    "qwen3_moe": _EXPERTS,
    "mixtral": _LOCAL | {"sliding_window": WINDOW},
    "glm4_moe": _ROUTED | {"attention_bias": True},
    "deepseek_v3": LATENT_MIXTURE,
    "minimax_m2": _LOCAL,
    "llama4_text": _LOCAL | {"intermediate_size_mlp": 96, "attention_chunk_size": WINDOW, "no_rope_layers": [1, 0]},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": DELTA_MIXTURE,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "granitemoehybrid": _LOCAL | _MAMBA | {"shared_intermediate_size": 32},
    "jamba": _EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gpt_oss": _LOCAL | _SLIDING | {"max_position_embeddings": 131072},
    "gpt2": {},
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}
_PROJECTOR = {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
_MULTIMODAL = {
    "gemma3": ("gemma3_text", _VISION),
    "mistral3": ("mistral", _VISION | {"model_type": "pixtral", "head_dim": 16}),
    "llama4": ("llama4_text", _VISION | _PROJECTOR),
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}),
}
FAMILIES = (*_TEXT, *_MULTIMODAL)


def save(folder, name, tokenizer, dtype=torch.bfloat16, **settings):
    """`settings` change the config of the text side."""
    text_type, vision = _MULTIMODAL.get(name, (name, None))
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    tokens |= {"bos_token_id": None, "pad_token_id": None}
    if text_type == "gemma4_text":
        tokens["vocab_size_per_layer_input"] = len(tokenizer)
    text = copy.deepcopy(_SIZES | tokens | _TEXT.get(text_type, {}) | settings)
    torch.manual_seed(0)
    if vision:
        sides = {"text_config": text | {"model_type": text_type}, "vision_config": dict(vision)}
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **sides, initializer_range=0.2))
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **text))
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 or key.endswith("bias"):  # norms of one and biases of zero would hide their own faults
            tensor += 0.2 * torch.randn_like(tensor)
        elif not tensor.any():  # some routers start at zero, where all experts tie
            tensor.normal_(std=0.2)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def reference(folder, with_report=False, **options):
    """Stock transformers in fp32, with the other modalities where the checkpoint has them."""
    is_multimodal = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": with_report} | options
    return kind.from_pretrained(folder, **options)

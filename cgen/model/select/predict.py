"""The fastest way to run a model, as far as that shows without running it. `trial` has the last word."""

from typing import Any

from cgen.checkpoint import Checkpoint
from cgen.checkpoint.fp8 import stored_scheme
from cgen.checkpoint.weights import Weights
from cgen.errors import ModelError
from cgen.model.fused import decoder, families
from cgen.model.hf.recurrence import STATE_LAYERS, recurrence_misfit, rule_of
from cgen.model.runner import FUSED, Path, Route

PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def foresee(checkpoint: Checkpoint, max_context: int, fastest: Path = "fused", weights: Weights | None = None) -> Route:
    """The first path from `fastest` on that nothing rules out. Without `weights`, only the config is read."""
    misfit = families.misfit(checkpoint) if fastest == "fused" else "no faster path was asked for"
    if weights and not misfit:
        misfit = decoder.stored_misfit(weights)
    if not misfit:
        return FUSED
    from cgen.model.hf.skeleton import skeleton  # transformers' models take a while to import

    reason = misfit if fastest == "stock" else _needs_stock(skeleton(checkpoint), max_context)
    return Route("stock", reason) if reason else Route("packed", misfit)


def require_readable(checkpoint: Checkpoint) -> None:
    """Before any weights are fetched, refuse tensors of the wrong name, shape or type, by their files' headers."""
    if not (preview := checkpoint.preview()):
        return
    from cgen.model.hf.skeleton import Role, roles, skeleton
    from cgen.model.hf.tensor_map import Sources

    sources = Sources(preview, model := skeleton(preview))
    tables = {sources.names.get(f"{name}.weight") for name, role in roles(model).items() if role is Role.TABLE}
    is_fp8 = bool(stored_scheme(preview))
    for name in sorted(preview.tensors.keys() - set(sources.skipped)):
        stored = preview.tensors[name]
        is_known = stored.is_float or (stored.is_fp8 and is_fp8 and name not in tables)
        if name.endswith(".weight") and not is_known:
            raise ModelError(f"{checkpoint.name}: {name} is {stored.dtype}, which config.json does not imply")


def _needs_stock(model: Any, max_context: int) -> str | None:
    """Why the model cannot be packed, if that shows without running it."""
    from cgen.model.hf import internals

    config = model.config.get_text_config()
    rules = {rule for module in model.modules() if (rule := rule_of(module))}
    if others := sorted(
        set(getattr(config, "layer_types", None) or ()) - PLAIN_LAYERS - set(STATE_LAYERS if rules else ())
    ):
        return f"it has layers of the type {others[0]}"
    if misfit := next(filter(None, (recurrence_misfit(config, rule) for rule in rules)), None):
        return misfit
    if not internals.can_change_attention(model):
        return "it does not use transformers' attention interface"
    if (switch := rope_switch(config)) and switch < max_context:
        return f"its rotation changes after {switch:,} tokens, and max_context is more than that"
    return None


def has_softcap(config: Any) -> bool:
    """Of transformers' implementations only the eager one applies it, and it hardly shows in small scores."""
    return bool(getattr(config, "attn_logit_softcapping", None))


def rope_switch(config: Any) -> int | None:
    """The length past which the whole sequence is rotated in another way."""
    settings = getattr(config, "rope_parameters", None) or {}
    for each in (settings, *settings.values()):  # there may be settings for each type of layer
        if isinstance(each, dict) and (each.get("rope_type") == "longrope" or each.get("long_mscale")):
            return int(each["original_max_position_embeddings"])
    return None

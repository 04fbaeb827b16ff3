"""How a model would run, from its small files alone."""

from collections.abc import Iterator
from typing import Any

import torch

from cgen.checkpoint import fp8
from cgen.checkpoint.files import Checkpoint
from cgen.model import memory
from cgen.model.fused.decoder import head_dim
from cgen.model.load import find_device, find_kernels
from cgen.model.runner import Path
from cgen.model.select.predict import foresee
from cgen_grammars import Constraint, Prompter, Tool, Turn, Vocabulary, catalog, unmasked_keywords
from cgen_kernels import reference

STATE_LAYERS = ("linear_attention", "mamba", "conv", "mlp", "moe")  # these keep no keys


def check(
    model: str,
    tools: tuple[Tool, ...] = (),
    dialect: str | None = None,
    chat_template: str | None = None,
    revision: str | None = None,
) -> Iterator[str]:
    """The lines of a report. What would stop the model or the tools from running is raised where it is found."""
    checkpoint, device = Checkpoint(model, revision), find_device("auto")
    yield f"Model:    {model} ({checkpoint.outer_config.model_type}, context {checkpoint.max_context:,})"
    path, reason = foresee(checkpoint, checkpoint.max_context)  # no template would help a model that cannot run
    chosen = catalog.find(dialect) if dialect else None
    detection = Prompter(checkpoint.load_tokenizer(), chat_template, chosen).detection
    yield f"Dialect:  {detection.dialect.name}: {detection.reason}"
    yield f"Path:     {path}: {reason}{'; a probe at load has the last word' * (path == 'packed')}"
    yield f"FP8:      {fp8.describe(checkpoint)}"
    kernels = find_kernels(device)
    name = (
        "plain torch (slow)" if kernels is reference else f"numba, {kernels.NAME}" if device.type == "cpu" else "Triton"
    )
    yield f"Kernels:  {name}, on {device}"
    sizes = memory.weight_bytes(checkpoint, True), 1000 * _token_bytes(checkpoint.config, path)
    weights, cache, free = map(memory.describe_bytes, (*sizes, memory.free_bytes(device)))
    cache = cache if path == "fused" else f"about {cache}"
    yield f"Memory:   {weights} of weights, and {cache} for each 1,000 tokens of context; {free} is free"

    if tools:
        Constraint(Vocabulary.of_bytes(), detection.dialect, Turn(tools))
        unmasked = {tool.name: keywords for tool in tools if (keywords := unmasked_keywords(tool))}
        yield f"Tools:    {len(tools)}, of which {len(unmasked)} have keywords that are checked after generation"
        for tool_name, keywords in unmasked.items():
            yield f"          {tool_name}: {', '.join(keywords)}"


def _token_bytes(config: Any, path: Path) -> int:
    """The keys and values of one token, as far as the usual settings tell. Loading measures them."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    layers = getattr(config, "per_layer_config", None) or [config] * len(kinds)
    width = sum(
        (getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads)
        * (getattr(layer, "qk_head_dim", None) or head_dim(layer))
        for layer, kind in zip(layers, kinds, strict=False)
        if kind not in STATE_LAYERS and hasattr(layer, "num_attention_heads")
    )
    return 2 * width * (torch.float32 if path == "stock" else torch.bfloat16).itemsize

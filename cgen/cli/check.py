"""How a model would run, from its small files alone."""

from collections.abc import Iterator
from dataclasses import replace

from cgen.checkpoint import Checkpoint, fp8
from cgen.core.limits import Limits
from cgen.model.budget import place
from cgen.model.select.predict import foresee
from cgen_grammars import Constraint, Prompter, Tool, Turn, Vocabulary, catalog, unmasked_keywords


def check(
    model: str,
    tools: tuple[Tool, ...] = (),
    dialect: str | None = None,
    chat_template: str | None = None,
    revision: str | None = None,
) -> Iterator[str]:
    """The lines of a report. What would stop the model or the tools from running is raised where it is found."""
    checkpoint = Checkpoint(model, revision)
    yield f"Model:    {model} ({checkpoint.outer_config.model_type}, context {checkpoint.max_context:,})"
    path, reason = foresee(checkpoint, checkpoint.max_context)  # no template would help a model that cannot run
    chosen = catalog.find(dialect) if dialect else None
    detection = Prompter(checkpoint.load_tokenizer(), chat_template, chosen).detection
    yield f"Dialect:  {detection.dialect.name}: {detection.reason}"
    if detection.is_inferred:
        declaration = replace(detection.dialect, name="my_model").as_python()
        yield from (f"          {line}" for line in declaration.splitlines())
    yield f"Path:     {path}: {reason}{'; a probe at load has the last word' * (path == 'packed')}"
    yield f"FP8:      {fp8.describe(checkpoint)}"
    budget = place(checkpoint, "auto", True, Limits())
    yield f"Kernels:  {budget.kernels.NAME}, on {budget.device}"
    yield f"Memory:   {budget.describe(path)}"

    if tools:
        Constraint(Vocabulary.of_bytes(), detection.dialect, Turn(tools))
        unmasked = {tool.name: keywords for tool in tools if (keywords := unmasked_keywords(tool))}
        yield f"Tools:    {len(tools)}, of which {len(unmasked)} have keywords that are checked after generation"
        for tool_name, keywords in unmasked.items():
            yield f"          {tool_name}: {', '.join(keywords)}"

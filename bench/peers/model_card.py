"""SmolLM2 unconstrained, with the tool prompt from its own model card."""

import json
import re
from pathlib import Path

from huggingface_hub import hf_hub_download

from cgen import Engine
from cgen.bench import BenchError
from cgen.bench.sides import Cgen, Outcome, Sampling
from cgen.bench.workload import Task

CARD_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # the cards of the smaller sizes give no tool prompt


class Card(Cgen):
    def __init__(self, engine: Engine) -> None:
        if engine.dialect.name != "smollm2":
            raise BenchError("--rows: card is for SmolLM2 only")
        super().__init__(engine, constrain=False)
        self._prompt = find_prompt(Path(hf_hub_download(CARD_MODEL, "README.md")).read_text(encoding="utf-8"))

    def answer(self, task: Task, sampling: Sampling, **options: object) -> Outcome:
        system = {"role": "system", "content": json.dumps(task.tools).join(self._prompt)}
        return super().answer(task.model_copy(update={"messages": [system, *task.messages], "tools": []}), sampling)


def find_prompt(card: str) -> tuple[str, str]:
    """The text before and after the tools. The card is only searched: neither its code nor its template is run."""
    found = re.search(r'Template\("""(.*?)\{\{ *tools *\}\}(.*?)"""\)', card, re.DOTALL)
    if not found:
        raise BenchError(f"the card of {CARD_MODEL} no longer holds a tool prompt")
    return found[1], found[2]

"""transformers' `generate` in the checkpoint's own precision, free or under an outlines grammar."""

import itertools
import json
import time
from typing import Any

import outlines
import torch
from outlines.backends.llguidance import LLGuidanceBackend
from transformers import AutoModelForCausalLM, DynamicCache, StoppingCriteria

from bench.harness.sides import Prompts
from cgen.bench import BenchError
from cgen.bench.regex_parsing import FORMATS, Format
from cgen.bench.sides import PLAIN_SAMPLING, Outcome, Sampling
from cgen.bench.workload import Task


def load(model: str, threads: int) -> Any:
    torch.set_num_threads(threads)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype="auto", use_safetensors=True, trust_remote_code=False)
    return loaded.to("cuda" if torch.cuda.is_available() else "cpu")


class _Clock(StoppingCriteria):
    first_token: float | None = None

    def __call__(self, token_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.first_token = self.first_token or time.perf_counter()
        return token_ids.new_zeros(len(token_ids), dtype=torch.bool)


class Transformers:
    def __init__(self, model: Any, prompts: Prompts, constrain: bool) -> None:
        if constrain and prompts.engine.dialect.name not in FORMATS:
            raise BenchError(f"--rows: outlines needs one of the formats {', '.join(FORMATS)}")
        self._model, self._prompts = model, prompts
        # One backend for the run: `outlines.Generator` would prepare the vocabulary again for each request.
        self._outlines = LLGuidanceBackend(outlines.from_transformers(model, prompts.tokenizer)) if constrain else None
        self._ready: dict[str, Any] = {}

    @torch.inference_mode()
    def answer(self, task: Task, sampling: Sampling) -> Outcome:
        token_ids, clock = self._prompts.token_ids(task), _Clock()
        ready, self._ready = self._ready, {}
        num_cached = ready["past_key_values"].get_seq_length() if ready else 0
        drawing = (
            {"do_sample": True, "temperature": sampling.temperature} if sampling.temperature else {"do_sample": False}
        )
        torch.manual_seed(sampling.seed)
        inputs = torch.tensor([token_ids], device=self._model.device)
        start = time.perf_counter()
        written = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=sampling.max_tokens,
            eos_token_id=self._prompts.stop_ids,
            pad_token_id=self._prompts.stop_ids[0],
            stopping_criteria=[clock],
            **(ready or self._constraint(task)),
            **(PLAIN_SAMPLING if sampling.temperature else {"repetition_penalty": 1.0}),
            **drawing,
        )[0, len(token_ids) :].tolist()
        return Outcome(
            seconds=time.perf_counter() - start,
            text=self._prompts.decode(written),
            dialect=self._prompts.engine.dialect.name,
            is_cut_off=written[-1] not in self._prompts.stop_ids,
            first_token_seconds=(clock.first_token or start) - start,
            num_prompt_tokens=len(token_ids),
            num_cached_tokens=num_cached,
            num_output_tokens=len(written),
            num_passes=len(written),
        )

    @torch.inference_mode()
    def cache_tools(self, task: Task, sampling: Sampling) -> None:
        pairs = zip(
            self._prompts.token_ids(task)[:-1], self._prompts.token_ids(task.with_other_question()), strict=False
        )
        prefix = [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        cache = DynamicCache(config=self._model.config)
        shared = torch.tensor([prefix], device=self._model.device)
        self._model(shared, past_key_values=cache, logits_to_keep=1)
        self._ready = {"past_key_values": cache} | self._constraint(task)

    def _constraint(self, task: Task) -> dict[str, Any]:
        if not self._outlines:
            return {}
        form = FORMATS[self._prompts.engine.dialect.name]
        grammar = call_grammar(task, form, self._prompts.tokenizer.get_added_vocab())
        return {"logits_processor": [self._outlines.get_cfg_logits_processor(grammar)]}


def call_grammar(task: Task, form: Format, added_tokens: dict[str, int]) -> str:
    """Prose, or calls in the model's own format, so that outlines too may decline or call several tools."""
    opener, closer = (
        f"<[{added_tokens[marker]}]>" if marker in added_tokens else json.dumps(marker) if marker else ""
        for marker in (form.opener, form.closer)
    )
    listed = f'{opener} SPACE? "[" SPACE? (call ("," SPACE? call)* SPACE?)? "]" SPACE? {closer}'
    repeated = f"({opener} SPACE? call SPACE? {closer} SPACE?)+" if opener else "call"
    calls = [f"%json {json.dumps(_call_schema(name, schema, form))}" for name, schema in task.schemas.items()]
    rules = [f"start: PROSE | {listed if form.is_list else repeated}", f"call: {' | '.join(calls)}"]
    return "\n".join([*rules, r"SPACE: /[ \n]{1,8}/", r"PROSE: /[^<{\[`\s][^<]*/"])


def _call_schema(name: str, schema: dict[str, Any], form: Format) -> dict[str, Any]:
    properties = {
        "name": {"const": name},
        form.arguments_key: {"type": "object", "additionalProperties": False} | schema,
    }
    call = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return call | {"$defs": schema.get("$defs", {}), "x-guidance": {"lenient": True}}

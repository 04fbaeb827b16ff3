"""Fit the starting weights of the drafts' scorer to a model's real replies, and count the passes that they save."""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cgen
from bench.data import workload
from cgen.checkpoint import Checkpoint
from cgen.core.request import Request
from cgen.core.sample import Pick
from cgen.core.sequence import Sequence
from cgen.defaults import DEFAULT
from cgen.draft import Drafter
from cgen.draft.scorer import WEIGHTS_FILE, Scorer
from cgen.draft.traits import Trait, all_traits
from cgen_grammars import Prompter, Vocabulary, prepare_tools

NUM_TUNING = 20  # of each BFCL split; the other benchmarks skip them
NOTE = "The ferry leaves at dawn, so pack the tent tonight, fill both flasks and leave the spare key with Mrs Okafor."
PROSE = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse.",
    "Give me five tips for sleeping better.",
    "Write a Python function that merges two sorted lists.",
    f"Correct any mistakes, and give the whole text again: {NOTE}",
]
ROW_COST = 0.1


def record(model: str) -> list[dict[str, Any]]:
    tasks = workload.from_bfcl(workload.CALL_SPLITS)[: NUM_TUNING * len(workload.CALL_SPLITS)]
    requests: list[dict[str, Any]] = [{"messages": task.messages, "tools": task.tools} for task in tasks]
    requests += [{"messages": [{"role": "user", "content": question}], "tools": []} for question in PROSE]
    with cgen.Engine(model) as engine:
        replies = engine.batch([request | {"temperature": 0, "max_tokens": 200} for request in requests])
    return [
        each | {"tokens": [token.id for token in reply.tokens]} for each, reply in zip(requests, replies, strict=True)
    ]


class Replayer:
    """Plays recorded replies to a drafter, with no model."""

    def __init__(self, model: str) -> None:
        checkpoint = Checkpoint(model)
        tokenizer = checkpoint.load_tokenizer()
        self.prompter = Prompter(tokenizer)
        self.stop_ids = checkpoint.stop_ids(tokenizer, self.prompter.detection.dialect.stop_tokens)
        self.vocabulary = Vocabulary(tokenizer, checkpoint.config.vocab_size, sorted(self.stop_ids))

    def play(self, drafter: Drafter, reply: dict[str, Any], salt: str | None) -> list[int]:
        """The rows of each pass, not counting the prompt's."""
        prompt = self.prompter.render(reply["messages"], prepare_tools(reply["tools"]))
        tokens, passes = [*reply["tokens"], min(self.stop_ids)], []
        sequence = Sequence(Request(cache_salt=salt), prompt, self.vocabulary, self.stop_ids, len(tokens), 0)
        num_cached = 0
        while not sequence.is_finished:
            start = len(sequence.tokens)
            draft = drafter.propose(sequence, start - num_cached, 1)
            drafter.finish(sequence, draft)
            passes.append(start + len(draft.tokens) - max(num_cached, sequence.num_prompt))
            for position in draft.masks:
                if not sequence.is_finished and sequence.tokens[start:] == draft.tokens[: position - start]:
                    num_cached = position
                    sequence.commit(Pick(tokens[len(sequence.picks)], "sampled"))
        drafter.forget(sequence)
        return passes

    def fit(self, replies: list[dict[str, Any]], num_epochs: int = 6) -> dict[Trait, float]:
        """Every other reply has a salt, so that the weights serve with a memory of earlier replies and without."""
        weights = dict.fromkeys(all_traits(), 0.0)
        for epoch in range(num_epochs):
            drafter = self.drafter(lambda rate=0.2 / (1 + epoch): Scorer(weights, rate))  # type: ignore[misc]
            for index, reply in enumerate(random.Random(epoch).sample(replies, len(replies))):
                self.play(drafter, reply, "salt" if index % 2 else None)
        return {trait: round(weight, 1) for trait, weight in weights.items()}

    def drafter(self, new_scorer: Callable[[], Scorer]) -> Drafter:
        """A new one has no memory, which would hold the answers."""
        return Drafter(self.vocabulary, ROW_COST, speculate=True, remember=True, new_scorer=new_scorer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT)
    parser.add_argument(
        "--replies", type=Path, default=Path("bench/runs/replies.json"), help="recorded once, then reused"
    )
    options = parser.parse_args()
    if not options.replies.exists():
        options.replies.parent.mkdir(parents=True, exist_ok=True)
        options.replies.write_text(json.dumps(record(options.model)))
    replies, replayer = json.loads(options.replies.read_bytes()), Replayer(options.model)
    weights, held_out = replayer.fit(replies[::2]), [reply for reply in replies[1::2] if reply["tools"]]
    print("Fitted to half of the replies, a pass over the other half has")
    for salt in (None, "salt"):
        drafter = replayer.drafter(lambda: Scorer(weights.copy()))
        passes = [rows for reply in held_out for rows in replayer.play(drafter, reply, salt)]
        tokens, rows = sum(len(reply["tokens"]) for reply in held_out) / len(passes), sum(passes) / len(passes)
        print(f"  {tokens:.2f} tokens and {rows:.1f} rows {'with' if salt else 'without'} a salt")
    fitted = {repr(trait): weight for trait, weight in replayer.fit(replies).items() if weight}
    WEIGHTS_FILE.write_text(json.dumps(fitted, indent=0) + "\n")


if __name__ == "__main__":
    main()

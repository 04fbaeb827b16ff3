"""Plain decoding in transformers, on random bf16 weights of the same shape. It prints tokens a second.

It has a process of its own, so that a slow or failed compilation costs only its own figure.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

from bench.gpu import random_llama


def tokens_per_second(shape: str, device: torch.device, num_prompt: int, num_tokens: int, *, compiled: bool) -> float:
    config = random_llama.config(shape)
    config.eos_token_id = None
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, num_prompt), device=device)
    clock = _Clock()
    # On a GPU, transformers compiles the decoding step whenever the cache is static.
    cache = {"cache_implementation": "static"} if compiled else {}
    for _ in range(3):  # the last run counts
        clock.times.clear()
        model.generate(prompt, max_new_tokens=num_tokens, do_sample=False, streamer=clock, **cache)
    _, first, *later = clock.times
    return len(later) / (later[-1] - first)


class _Clock:
    """A streamer, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """transformers calls this after the last token."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=random_llama.SHAPES)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("num_prompt", type=int)
    parser.add_argument("num_tokens", type=int)
    parser.add_argument("mode", choices=["eager", "compiled"])
    options = vars(parser.parse_args())
    print(tokens_per_second(compiled=options.pop("mode") == "compiled", **options))


if __name__ == "__main__":
    main()

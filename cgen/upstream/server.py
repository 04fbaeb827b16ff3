"""What differs between vLLM and SGLang, and the request that both take."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cgen.core.request import Request
from cgen.core.sample import Draw
from cgen.upstream.client import Address
from cgen_grammars import RequestError


class Kind(NamedTuple):
    name: str
    flags: str  # that make it apply cgen's grammars
    grammar_fields: Callable[[str], dict[str, Any]]


VLLM = Kind(
    "vLLM",
    "--structured-outputs-config.backend guidance and without --reasoning-parser",
    lambda grammar: {"structured_outputs": {"grammar": grammar}},
)
SGLANG = Kind("SGLang", "--grammar-backend llguidance", lambda grammar: {"ebnf": grammar})
KINDS = {"vllm": VLLM, "sglang": SGLANG}  # by `owned_by` in their lists of models


@dataclass(frozen=True)
class Server:
    address: Address
    kind: Kind
    name: str  # that the model answers to
    model: str  # its hub name or folder
    max_context: int | None
    heeds_seeds: bool = True

    def __str__(self) -> str:
        return f"{self.kind.name} at {self.address.url}"

    def check(self, request: Request) -> None:
        """Refuse what the server would pass over. It refuses a value past its own range by name."""
        if request.seed is not None and request.temperature and not self.heeds_seeds:
            raise RequestError(f"seed: {self.kind.name} heeds it only under --enable-deterministic-inference")
        if request.top_logprobs and self.kind is not VLLM:
            raise RequestError(f"top_logprobs: {self.kind.name} does not give their token ids")

    def body(
        self,
        prompt: list[int],
        max_tokens: int,
        grammar: str | None,
        stop_ids: Iterable[int],
        options: Mapping[str, Any],
    ) -> dict[str, Any]:
        return {
            "model": self.name,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "stop_token_ids": list(stop_ids),
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            **(self.kind.grammar_fields(grammar) if grammar else {}),
            **options,
        }


def sampling_options(request: Request, draw: Draw) -> dict[str, Any]:
    """Every setting is given, or the server's own defaults would apply."""
    # A greedy request draws only to resample, and should then still repeat. Other seeds would only slow the server.
    is_seeded = draw.temperature and (request.seed is not None or not request.temperature)
    return {
        "temperature": draw.temperature,
        "top_k": (draw.top_k or -1) if draw.top_p else 1,
        "top_p": draw.top_p or 1,
        "min_p": draw.min_p,
        "seed": int(digest(draw.key)[:15], 16) if is_seeded else None,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
        "repetition_penalty": request.repetition_penalty,
        "logit_bias": request.logit_bias or None,
    }


def digest(value: tuple[Any, ...]) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()

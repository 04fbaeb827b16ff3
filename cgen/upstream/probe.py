"""At the start: which server it is, and whether it has the same tokenizer and applies grammars."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import AliasChoices, BaseModel, Field

from cgen.checkpoint.tokenizer import Tokenizer
from cgen.errors import BusyError, UpstreamError
from cgen.runtime import start_check
from cgen.upstream.client import Address, Client
from cgen.upstream.server import KINDS, SGLANG, Server
from cgen_grammars import Dialect, RequestError, Vocabulary
from cgen_grammars.mask.grammar import NO_FORCING

T = TypeVar("T")
PATIENCE = 120  # seconds; a server builds its mask engine for the first grammar
_NUM_SAMPLES = 500
_UNLIKELY = "zq7"  # no model goes on like this of its own accord


class _Card(BaseModel):
    id: str
    owned_by: str = ""
    root: str | None = None
    parent: str | None = None  # of a LoRA adapter
    max_model_len: int | None = None

    @property
    def source(self) -> str:
        """Where its tokenizer can be found from here. The server's own folder may be on another machine."""
        return self.id if not self.root or (os.path.isabs(self.root) and not os.path.isdir(self.root)) else self.root


class _Cards(BaseModel):
    data: list[_Card] = Field(min_length=1)


class _SGLangInfo(BaseModel):
    max_req_input_len: int | None = None  # less than the context, by what its KV cache and its drafts take
    enable_deterministic_inference: bool = False


class _Text(BaseModel):
    text: str = Field(validation_alias=AliasChoices("prompt", "text"))


def find_server(url: str, key: str | None = None, model: str | None = None) -> Server:
    """`model` picks among the server's models, if it has several."""
    address = Address.parse(url, key)

    async def find(client: Client) -> Server:
        cards = [card for card in (await client.ask("/v1/models", _Cards)).data if not card.parent]
        named = [card for card in cards if model in (card.id, card.root)]
        if not named and len({card.root for card in cards}) != 1:
            raise UpstreamError(f"name one of its models: {', '.join(card.id for card in cards)}")
        card = (named or cards)[0]
        if not (kind := KINDS.get(card.owned_by)):
            raise UpstreamError(f"it is neither vLLM nor SGLang: its models are owned by {card.owned_by!r}")
        known = address, kind, card.id, card.source
        if kind is not SGLANG:
            return Server(*known, card.max_model_len)
        info = await client.ask("/server_info", _SGLangInfo)
        return Server(*known, info.max_req_input_len or card.max_model_len, info.enable_deterministic_inference)

    return _talk(address, find)


def probe(server: Server, tokenizer: Tokenizer, vocabulary: Vocabulary, dialect: Dialect) -> None:
    async def prove(client: Client) -> None:
        if not await _has_same_tokens(client, server, tokenizer, vocabulary, dialect):
            raise UpstreamError(
                f"{server.kind.name} runs {server.model}, which has another tokenizer; name that model or a copy of "
                "it, with --model on the command line"
            )
        try:
            problem = await _grammar_problem(client, server, vocabulary)
        except (RequestError, UpstreamError) as error:
            problem = f"failed on a grammar ({error})"
        if problem:
            raise UpstreamError(f"{server.kind.name} {problem}; start it with {server.kind.flags}")

    _talk(server.address, prove)


async def _has_same_tokens(
    client: Client, server: Server, tokenizer: Tokenizer, vocabulary: Vocabulary, dialect: Dialect
) -> bool:
    """Whether both spell the markers, the stop tokens and a spread of others alike. Decoders differ in their spaces."""
    spread = range(0, vocabulary.size, max(1, vocabulary.size // _NUM_SAMPLES))
    tokens = [token for token in spread if not vocabulary.is_special(token) and vocabulary.token_bytes(token).isascii()]
    tokens += [*vocabulary.markers(dialect.texts), *vocabulary.stop_ids]
    body = {"model": server.name, "tokens": tokens, "skip_special_tokens": False}
    try:
        theirs = (await client.ask("/detokenize", _Text, body)).text
    except RequestError:  # ids past its vocabulary
        return False
    ours = tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)
    return "".join(theirs.split()) == "".join(ours.split())


async def _grammar_problem(client: Client, server: Server, vocabulary: Vocabulary) -> str | None:
    """The grammar holds text and a token's id, which only llguidance reads."""
    (token, *_) = prompt = vocabulary.encode("Hello")
    grammar = f'{NO_FORCING}start: "{_UNLIKELY}" <[{token}]>'
    body = server.body(prompt, len(_UNLIKELY) + 1, grammar, vocabulary.stop_ids, {"temperature": 0, "logprobs": 0})
    tokens = [pick.token async for chunk in client.complete(body) for pick in chunk.picks]
    if not tokens:
        raise UpstreamError("it streams no token ids, so it is too old")
    written = vocabulary.spell(each for each in tokens if each < vocabulary.size and each not in vocabulary.stop_ids)
    return None if written == _UNLIKELY.encode() + vocabulary.token_bytes(token) else "did not apply a grammar"


def _talk(address: Address, conversation: Callable[[Client], Awaitable[T]]) -> T:
    """On another thread, since the caller's may be running an event loop."""

    async def run() -> T:
        async with asyncio.timeout(PATIENCE), contextlib.aclosing(Client(address)) as client:
            return await conversation(client)

    try:
        return start_check(lambda: asyncio.run(run())).result()
    except (UpstreamError, RequestError, BusyError, TimeoutError) as error:
        raise UpstreamError(f"{address.url}: {str(error) or f'no answer within {PATIENCE} s'}") from None

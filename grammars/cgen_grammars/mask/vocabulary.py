"""A model's tokens, as the mask engine and the parser need them."""

import functools
import json
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import llguidance
import tokenizers

from cgen_grammars.errors import RequestError

_SPECIAL = b"\xff"  # llguidance's prefix for a token that no text matches
# Tokens that match a slice are allowed all at once inside a string, so each quote mark is kept out of the slices.
_BARS = re.compile("[|｜]").search  # as in control tokens, which not every tokenizer flags as special
_SLICES = [rf"""[^"'\\\x00-\x1F\x7F]{count}""" for count in ("{1,10}", "{1,30}", "+")]


class Spellings(NamedTuple):
    """A tokenizer's tokens as the mask engine reads them: the slow part of making a `Vocabulary`."""

    texts: list[bytes]
    special: frozenset[int]  # of the added tokens

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer) -> Self:
        try:
            table = llguidance.LLTokenizer(backend.to_str(), eos_token=0, slices=[])
        except ValueError as error:
            raise RequestError(f"tokenizer: only byte-level and SentencePiece vocabularies work: {error}") from error
        known = range(table.vocab_size)
        added = (token for token in backend.get_added_tokens_decoder() if token in known)
        return cls([table.decode_bytes([token]) for token in known], frozenset(filter(table.is_special_token, added)))


class Vocabulary:
    """One for each model: a transformers fast tokenizer, the width of the logits, and the ids that end a turn."""

    def __init__(self, tokenizer: Any, size: int, stop_ids: Sequence[int], spellings: Spellings | None = None) -> None:
        if not stop_ids or not all(0 <= token < size for token in stop_ids):
            raise RequestError(f"stop_ids: expected one or more ids below {size}, not {list(stop_ids)}")
        self.size = size
        self.stop_ids = tuple(dict.fromkeys(stop_ids))
        self._plain: tokenizers.Tokenizer | None = None
        self._added: dict[str, int] = {}  # ordinary tokens that the tokenizer matches before its model runs
        self._tags: set[int] = set()  # added tokens that a dialect may have as markers
        if tokenizer is None:
            self._bytes = [bytes([byte]) for byte in range(256)] + [b""] * (size - 256)
            self._special = frozenset(range(256, size))
        else:
            self._read(tokenizer, spellings or Spellings.of(backend_of(tokenizer)))
        self._engines: dict[frozenset[int], llguidance.LLTokenizer] = {}
        self._markers: dict[tuple[str, ...], frozenset[int]] = {}
        self._lock = threading.Lock()
        self._encoder = _Encoder(self, self._added)

    @classmethod
    @functools.cache
    def of_bytes(cls) -> "Vocabulary":
        """One token for each byte, and a stop token."""
        return cls(None, 257, [256])

    def _read(self, tokenizer: Any, spellings: Spellings) -> None:
        backend, known = backend_of(tokenizer), range(min(self.size, len(spellings.texts)))
        self._bytes = spellings.texts[: self.size] + [b""] * (self.size - len(known))
        special = {token for token, text in enumerate(self._bytes) if not text}.union(self.stop_ids)
        template = str(tokenizer.chat_template)
        for token, added in backend.get_added_tokens_decoder().items():
            # llguidance takes every added token in angle brackets for a special one, `<div>` as well as `<|user|>`.
            if token in known and (added.special or token in spellings.special):
                self._bytes[token] = added.content.encode()
                self._tags.add(token)
                if added.special or token in self.stop_ids or added.content in template or _BARS(added.content):
                    special.add(token)
                else:
                    special.discard(token)
            if token in known and token not in special and self._bytes[token] == added.content.encode():
                self._added[added.content] = token
        for token in known:
            if not self._bytes[token] and backend.id_to_token(token) in ("<0xFF>", "ÿ"):
                self._bytes[token] = _SPECIAL
        self._special = frozenset(special)
        self._plain = _plain_tokenizer(backend)

    @property
    def num_mask_words(self) -> int:
        """The int32 words in a mask, which has one bit for each token."""
        return -(-self.size // 32)

    def token_bytes(self, token: int) -> bytes:
        """The token's text. A special token gives its spelling."""
        return self._bytes[token]

    def spell(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self._bytes.__getitem__, tokens))

    def is_special(self, token: int) -> bool:
        return token in self._special

    def encode(self, text: str | bytes) -> list[int]:
        """Tokens that continue a sequence with exactly this text: no special token and no added space."""
        return self._encoder(text)

    def markers(self, texts: tuple[str, ...]) -> frozenset[int]:
        """The special tokens and added tags that occur in a dialect's `texts`, but for stop tokens."""
        if texts not in self._markers:
            joined = "\0".join(texts).encode()
            candidates = (token for token in self._tags if token not in self.stop_ids and self._bytes[token])
            self._markers[texts] = frozenset(token for token in candidates if self._bytes[token] in joined)
        return self._markers[texts]

    def mask_tokenizer(self, texts: tuple[str, ...]) -> llguidance.LLTokenizer:
        """The mask engine's tokenizer, in which the `markers` match their spelling.

        A marker is then the same to the grammar and the parser, whether it is one token or several.
        """
        markers = self.markers(texts)
        with self._lock:
            if markers not in self._engines:
                encoder = _Encoder(self, self._added | {self._bytes[token].decode(): token for token in markers})
                source = _Source(self._bytes, self._special - markers, self.stop_ids[0], encoder)
                wrapper = llguidance.TokenizerWrapper(source)
                self._engines[markers] = llguidance.LLTokenizer(wrapper, eos_token=list(self.stop_ids), slices=_SLICES)
            return self._engines[markers]

    def _encode_piece(self, text: str) -> list[int]:
        exact = text.encode(errors="surrogateescape")
        if self._plain and not re.search("[\udc80-\udcff]", text):
            tokens = self._plain.encode(text, add_special_tokens=False).ids
            is_ordinary = all(token < self.size and token not in self._special for token in tokens)
            if is_ordinary and self.spell(tokens) == exact:
                return tokens
        return self._encode_greedily(exact)

    @functools.cached_property
    def _ordinary_tokens(self) -> dict[bytes, int]:
        return {text: token for token, text in enumerate(self._bytes) if token not in self._special}

    def _encode_greedily(self, text: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + 32), start, -1)
            end = next((end for end in ends if text[start:end] in self._ordinary_tokens), None)
            if end is None:
                raise RequestError(f"the model's vocabulary cannot spell {text[start : start + 16]!r}")
            tokens.append(self._ordinary_tokens[text[start:end]])
            start = end
        return tokens


def backend_of(tokenizer: Any) -> tokenizers.Tokenizer:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise RequestError(f"tokenizer: {type(tokenizer).__name__} is not a fast tokenizer, as from a tokenizer.json")
    return tokenizer.backend_tokenizer


def stop_ids(tokenizer: Any, markers: Iterable[str], *settings: int | list[int] | None) -> list[int]:
    """The tokens that end a turn: those in `eos_token_id` settings, the tokenizer's own, and the `markers` it has."""
    named = [*settings, tokenizer.eos_token_id, *map(tokenizer.get_added_vocab().get, markers)]
    ids = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
    return [token for token in dict.fromkeys(ids) if token is not None and token < len(tokenizer)]


class _Encoder:
    """Encodes text, giving each of `whole` its one token."""

    def __init__(self, vocabulary: Vocabulary, whole: dict[str, int]) -> None:
        self._whole = whole
        self._split = re.compile(f"({'|'.join(map(re.escape, sorted(whole, key=len, reverse=True))) or '(?!)'})").split
        self._encode_piece = vocabulary._encode_piece

    def __call__(self, text: str | bytes) -> list[int]:
        tokens = []
        for index, piece in enumerate(
            self._split(text if isinstance(text, str) else text.decode(errors="surrogateescape"))
        ):
            tokens += [self._whole[piece]] if index % 2 else self._encode_piece(piece) if piece else []
        return tokens


class _Source:
    """A tokenizer in the shape that llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, texts: list[bytes], special: Iterable[int], stop_id: int, encoder: _Encoder) -> None:
        self.tokens = list(texts)
        self.special_token_ids = sorted(special)
        for token in self.special_token_ids:
            self.tokens[token] = _SPECIAL + b"<[%d]>" % token
        self.eos_token_id = stop_id
        self._encoder = encoder
        self._encode = functools.lru_cache(maxsize=4096)(encoder)  # the same forced text comes up again and again

    def __call__(self, text: str | bytes) -> list[int]:
        try:
            return self._encode(text) if len(text) <= 256 else self._encoder(text)
        except RequestError:
            return []  # nothing is forced, and the matcher reports the dead end


def _plain_tokenizer(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """The same model, without the steps that change text: added tokens, a leading space, Unicode normalization."""

    def steps(component: Any, key: str) -> list[dict[str, Any]]:
        pending = [json.loads(component.__getstate__())] if component else []
        while any(step["type"] == "Sequence" for step in pending):
            pending = [inner for step in pending for inner in step.get(key, [step])]
        return pending

    unprefixed = {"add_prefix_space": False, "prepend_scheme": "never"}
    splitters = [
        {key: unprefixed.get(key, value) for key, value in step.items()}
        for step in steps(backend.pre_tokenizer, "pretokenizers")
    ]
    replacements = [step for step in steps(backend.normalizer, "normalizers") if step["type"] == "Replace"]
    description = {
        "normalizer": {"type": "Sequence", "normalizers": replacements},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    plain = tokenizers.Tokenizer.from_str(json.dumps(description))
    plain.model = backend.model
    return plain

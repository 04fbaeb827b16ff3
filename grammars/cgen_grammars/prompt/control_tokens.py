"""Prompt text to token ids, so that only the template can write a control token.

A request's text is passed through `hide` before the template sees it. That swaps the first character of each control
token in it for a secret run of digits, which survives `tojson`, `upper` and `trim`. Whatever control tokens the
rendered prompt then holds are the template's own.
"""

import itertools
import re
import secrets
import threading
from array import array
from collections.abc import Iterable
from typing import Any

import cachetools
from tokenizers import AddedToken, Tokenizer

_CACHED_CHARACTERS = 8_000_000
_ORDINARY = re.compile(r"[\w\s]*")  # words and whitespace mark nothing, even where a template holds them
_CODE_DIGITS = 7  # enough for any code point
# What `tokenizers` strips beside a token: Python's whitespace, less the four ASCII separators.
_WHITESPACE = "".join(filter(str.isspace, map(chr, itertools.chain(range(0x1C), range(0x20, 0x3001)))))


class Encoder:
    """Control tokens are the special ones, and the added ones that `markup` (a template, a dialect) writes."""

    def __init__(self, backend: Tokenizer, markup: str) -> None:
        added = backend.get_added_tokens_decoder()
        controls = {
            token_id: token
            for token_id, token in added.items()
            if token.special or (token.content in markup and not _ORDINARY.fullmatch(token.content))
        }
        self._controls = {token.content: (token_id, token) for token_id, token in controls.items()}
        self._control_ids = {token_id: token.content for token_id, token in controls.items()}
        self._written = re.compile(f"({_any_of(self._controls)})")
        # A token's start at the end of a text is hidden too, since the template may put its rest straight after.
        cut_short = _any_of((token for token in self._controls if not token[0].isalnum()), or_else=r"\s*+\Z")
        self._typed = re.compile(f"(?={_any_of(self._controls)}|{cut_short}).", re.DOTALL)

        self._secret = str(10**24 + secrets.randbelow(10**24))
        self._hidden = re.compile(rf"{self._secret}(\d{{{_CODE_DIGITS}}})")
        self._boundary = AddedToken(f"<{self._secret}>", normalized=False)
        ordinary = {token_id: token for token_id, token in added.items() if token_id not in controls}
        self._plain = _View(backend, ordinary | {-1: self._boundary})
        # Such tokens match or not by the text around them, so segments alone may not give the tokenizer's ids.
        needs_context = any(t.single_word or (t.normalized and backend.normalizer) for t in controls.values())
        self._whole = _View(backend, added) if needs_context else None

        cache: Any = cachetools.LRUCache(_CACHED_CHARACTERS, getsizeof=lambda entry: entry[1])
        self._cached_segment = cachetools.cached(cache, lock=threading.Lock())(self._segment)

    def hide(self, value: Any) -> Any:
        """A copy of JSON data in whose strings no control token can be found."""
        if isinstance(value, str):
            return self._typed.sub(lambda match: self._code(match[0]), value)
        if isinstance(value, dict):
            return {self._hide_key(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        return value

    def reveal(self, text: str) -> str:
        return self._hidden.sub(lambda match: chr(int(match[1])), text)

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered prompt, with what was hidden in it as plain text."""
        pieces = self._written.split(text)
        token_ids: list[int] = []
        for index in range(0, len(pieces), 2):
            segment = pieces[index]
            if index and self._controls[pieces[index - 1]][1].rstrip:
                segment = segment.lstrip(_WHITESPACE)
            next_id, next_token = self._controls[pieces[index + 1]] if index + 1 < len(pieces) else (None, None)
            if next_token is not None and next_token.lstrip:
                segment = segment.rstrip(_WHITESPACE)
            if segment:
                token_ids += self._cached_segment(segment, index == 0)[0]
            if next_id is not None:
                token_ids.append(next_id)
        if self._whole is not None:
            whole = self._whole.encode(self.reveal(text))
            if self._controls_in(whole) == self._controls_in(token_ids):
                return whole
        return token_ids

    def _segment(self, segment: str, is_first: bool) -> tuple[Iterable[int], int]:
        """The ids of text between two control tokens, and their size in the cache."""
        text = self.reveal(segment)
        token_ids = array("I")
        for token_id in self._encode_plain(text, is_first):
            control = self._control_ids.get(token_id)
            if control is not None and control in text:  # the vocabulary itself can reach it, as in unigram models
                token_ids.extend(part for character in control for part in self._encode_plain(character, False))
            else:
                token_ids.append(token_id)
        return token_ids, max(len(segment), 100)

    def _encode_plain(self, text: str, is_first: bool) -> list[int]:
        # SentencePiece adds a space at the start of the whole text only, so a later segment must not look like it.
        return self._plain.encode(text) if is_first else self._plain.encode(self._boundary.content + text)[1:]

    def _controls_in(self, token_ids: list[int]) -> list[int]:
        return [token_id for token_id in token_ids if token_id in self._control_ids]

    def _hide_key(self, key: str) -> str:
        # Some templates write a key as the tag <key>. Hiding its last character keeps sorted keys in their order.
        if (tag := self._written.match(f"<{key}>")) and (last := tag.end() - 3) >= 0:
            return str(self.hide(key[:last]) + self._code(key[last]) + self.hide(key[last + 1 :]))
        return str(self.hide(key))

    def _code(self, character: str) -> str:
        return f"{self._secret}{ord(character):0{_CODE_DIGITS}}"


class _View:
    """A tokenizer that shares `backend`'s vocabulary, knows only the given added tokens, and never truncates."""

    def __init__(self, backend: Tokenizer, added: dict[int, AddedToken]) -> None:
        self._tokenizer = Tokenizer(backend.model)
        self._tokenizer.normalizer = backend.normalizer
        self._tokenizer.pre_tokenizer = backend.pre_tokenizer
        self._tokenizer.add_tokens(list(added.values()))
        self._real_ids = {self._tokenizer.token_to_id(token.content): real for real, token in added.items()}

    def encode(self, text: str) -> list[int]:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return [self._real_ids.get(token_id, token_id) for token_id in encoding.ids]


def _any_of(words: Iterable[str], or_else: str | None = None) -> str:
    """A pattern for the longest of `words`, shaped as a trie so that thousands of them cost no more than a few.

    `or_else` may stand in for the rest of a word that has begun.
    """

    def rest_of(suffixes: list[str], fallback: list[str]) -> str:
        branches = [
            re.escape(first) + rest_of([word[1:] for word in group], [or_else] if or_else else [])
            for first, group in itertools.groupby(filter(None, suffixes), key=lambda word: word[0])
        ]
        branches += [""] if "" in suffixes else fallback
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

    return rest_of(sorted(words), ["(?!)"])

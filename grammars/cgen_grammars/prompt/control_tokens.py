"""Prompt text to token ids, so that only the template can write a control token.

A request's text is passed through `hide` before the template sees it. That swaps the first character of each control
token in it for a secret run of digits, which survives `tojson`, `upper` and `trim`. Whatever control tokens the
rendered prompt then holds are the template's own.
"""

import itertools
import re
import secrets
import sys
import threading
from collections.abc import Hashable, Iterable
from typing import Any

import cachetools
import numpy as np
from tokenizers import AddedToken, Tokenizer

_CACHED_BYTES = 16 * 2**20
_ENTRY_BYTES = 600  # of the objects around one cached segment
_WINDOW, _USUAL_TOKEN_LENGTH = 2**14, 6  # characters
_TOKENS_OF_A_CUT = 64  # more than a window's ends can add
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

        cache: Any = cachetools.LRUCache(_CACHED_BYTES, getsizeof=lambda entry: entry[1])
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

    def encode(self, text: str, owner: Hashable = None) -> np.ndarray:
        """A rendered prompt, with what was hidden in it as plain text: [2, tokens], the ids and where each ends.

        The ends are offsets into the revealed text. Time shows what is cached, so each `owner` has its own entries.
        """
        pieces = self._written.split(text)
        parts, offset = [np.empty((2, 0), np.int32)], 0
        for index in range(0, len(pieces), 2):
            segment = kept = pieces[index]
            if index and self._controls[pieces[index - 1]][1].rstrip:
                kept = kept.lstrip(_WHITESPACE)
            start = offset + len(segment) - len(kept)
            next_id, next_token = self._controls[pieces[index + 1]] if index + 1 < len(pieces) else (None, None)
            if next_token is not None and next_token.lstrip:
                kept = kept.rstrip(_WHITESPACE)
            if kept:
                parts.append(self._cached_segment(kept, index == 0, owner)[0] + np.array([[0], [start]], np.int32))
            offset += len(self.reveal(segment))
            if next_id is not None:
                offset += len(pieces[index + 1])
                parts.append(np.array([[next_id], [offset]], np.int32))
        tokens = np.hstack(parts)
        if self._whole is not None:
            whole = self._whole.encode(self.reveal(text))
            if self._controls_in(whole) == self._controls_in(tokens):
                return whole
        return tokens

    def is_surely_longer(self, text: str, num_tokens: int, owner: Hashable = None) -> bool:
        """Counts in windows, since tokenizing takes hundreds of times a text's size. Usual texts are not counted."""
        starts = range(0, len(text), _WINDOW) if len(text) > _USUAL_TOKEN_LENGTH * num_tokens else ()
        counts = (self.encode(text[at : at + _WINDOW], owner).shape[1] - _TOKENS_OF_A_CUT for at in starts)
        return any(total > num_tokens for total in itertools.accumulate(counts))

    def _segment(self, segment: str, is_first: bool, owner: Hashable) -> tuple[np.ndarray, int]:
        """The tokens of text between two control tokens, and their size in the cache."""
        text = self.reveal(segment)
        tokens = self._encode_plain(text, is_first)
        # The vocabulary itself may reach a control token, as in unigram models.
        if typed := {found for found in set(self._controls_in(tokens)) if self._control_ids[found] in text}:
            spelled = {
                found: [part for mark in self._control_ids[found] for part in self._encode_plain(mark, False)[0]]
                for found in typed
            }
            pairs = [(part, end) for found, end in tokens.T.tolist() for part in spelled.get(found, [found])]
            tokens = np.array(pairs, np.int32).T
        return tokens, sys.getsizeof(segment) + tokens.nbytes + _ENTRY_BYTES

    def _encode_plain(self, text: str, is_first: bool) -> np.ndarray:
        if is_first:
            return self._plain.encode(text)
        # SentencePiece adds a space at the start of the whole text only, so a later segment must not look like it.
        tokens = self._plain.encode(self._boundary.content + text)[:, 1:]
        tokens[1] -= len(self._boundary.content)
        return tokens

    def _controls_in(self, tokens: np.ndarray) -> list[int]:
        return [token_id for token_id in tokens[0].tolist() if token_id in self._control_ids]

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

    def encode(self, text: str) -> np.ndarray:
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)  # `encode` would hold the GIL
        token_ids = [self._real_ids.get(token_id, token_id) for token_id in encoding.ids]
        return np.array([token_ids, [end for _, end in encoding.offsets]], np.int32)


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

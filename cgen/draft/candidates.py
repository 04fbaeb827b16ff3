"""What the prompt, the schema and earlier output suggest comes next.

Candidates are about bytes, not tokens: a word copied into quotes is cut into other tokens than it was in the question.
"""

import itertools
import re
import string
from collections.abc import Generator, Iterator
from typing import NamedTuple, get_args

from cgen.core.sequence import Sequence
from cgen.draft import traits
from cgen.draft.call_layout import CallLayout, Key, keys_of, keys_of_answer
from cgen.draft.traits import Count, Joint, Kind, Length, Next, Owed, Place, Source, Trait

REACH = 24  # bytes of a continuation, enough to fix its first token
MAX_QUESTION = 1000  # bytes
MAX_SEARCHED = 1 << 17  # bytes of one source, so that a step's work stays bounded
_KINDS: dict[str, Kind] = {"number": "number", "numbers": "number", "flag": "flag"}  # other keys hold text
_COUNTS: tuple[Count, ...] = get_args(Count)
_LENGTHS: tuple[Length, ...] = get_args(Length)
_MARKS_AS_SPACES = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
_ANSWER_LAYOUT = CallLayout(None)
_IDENTIFIER = re.compile(rb"[\w.-]+")
_WORD = re.compile(rb"[a-z]{3,5}")  # a stem will do
_NUMBER = re.compile(rb"(?<![\w.])-?\d(?:,?\d)*(?:\.\d+)?")
_PHRASE = re.compile(rb"""(?<=[ (\[]['"])[^'"]{1,40}(?=['"])|(?<=[^.?!] )[A-Z][\w-]+(?: [A-Z][\w-]*)*""")


class Candidate(NamedTuple):
    traits: tuple[Trait, ...]
    text: bytes


class Candidates:
    """Those for one sequence."""

    def __init__(self, sequence: Sequence, layout: CallLayout, memory: bytes) -> None:
        self._layout, self._memory = layout, memory
        self._prompt = sequence.prompt.text.encode()[-MAX_SEARCHED:]
        self._answer_keys = keys_of_answer(answer.text) if (answer := sequence.turn.answer) else ()
        # The schema shares the last message with the question.
        self._question = sequence.prompt.question.encode()[-MAX_QUESTION:] if answer else _last_message(sequence)
        self._tools = {tool.name.encode(): tool for tool in sequence.turn.callable_tools}
        self._named: set[bytes] = set()  # those that the output has mentioned
        self._folded = self._question.lower()
        self._words = b" " + self._folded.translate(_MARKS_AS_SPACES)
        stems = set(_WORD.findall(self._folded))
        self._likeliest = max(
            self._tools, key=lambda name: len(stems.intersection(_WORD.findall(name.lower()))), default=b""
        )
        self._mentions = {
            "number": [(found[0].replace(b",", b""), found.start()) for found in _NUMBER.finditer(self._question)],
            "text": [(found[0], found.start()) for found in _PHRASE.finditer(self._question)],
        }

    def after(self, output: bytes) -> Iterator[Candidate]:
        """Candidates for what follows `output`, the reply so far."""
        output = output[-MAX_SEARCHED:]
        name, call = self._current_call(output)
        keys, layout = (keys_of(self._tools[name]), self._layout) if name else (self._answer_keys, _ANSWER_LAYOUT)
        places = sorted(
            (at + len(lead), i) for i, key in enumerate(keys) if (at := call.rfind(lead := layout.lead(key))) >= 0
        )
        place: Place
        if places:
            written, value = [keys[i] for _, i in places], call[places[-1][0] :]
            place, kind = yield from self._in_arguments(output, layout, name, keys, written, value)
        else:
            place, kind = "head" if name else "prose", None
            if name := name or self._likeliest:
                opening = self._layout.opening(name, next(iter(keys_of(self._tools[name])), None))
                if (num_done := _overlap(output, opening)) or not output:
                    place = "head"
                    yield Candidate((traits.Opens(_COUNTS[min(num_done, 2)], name in output),), opening[num_done:])
        sources: dict[Source, bytes] = {"output": output[:-1], "prompt": self._prompt, "memory": self._memory}
        for source, text in sources.items():
            length, end = _longest_match(output, text)
            if length:
                following = (output if source == "output" else text)[end : end + REACH]
                where = traits.RepeatsAt(source, place, kind, _beginning(following))
                yield Candidate((traits.Repeats(source, length, place == "prose"), where), following)

    def _current_call(self, output: bytes) -> tuple[bytes, bytes]:
        """The tool named last, and the text since."""
        self._named |= self._tools.keys() & _IDENTIFIER.findall(output[-256:])
        end, name = max(
            ((at + len(name), name) for name in self._named if (at := output.rfind(name)) >= 0), default=(0, b"")
        )
        return name, output[end:]

    def _in_arguments(
        self, output: bytes, layout: CallLayout, name: bytes, keys: tuple[Key, ...], written: list[Key], value: bytes
    ) -> Generator[Candidate, None, tuple[Place, Kind | None]]:
        """`value` is all that follows the lead of the last key written. Returns where the output stands."""
        key = written[-1]
        missing = [other for other in keys[keys.index(key) :] + keys if other not in written]
        unused = {
            kind: [each for each in found if not _has_value(output, each[0])] for kind, found in self._mentions.items()
        }
        left = bool(unused["number"]), bool(unused["text"])
        owed: Owed = "required" if any(other.is_required for other in missing) else "optional" if missing else "none"
        pieces: dict[Joint, bytes] = {"close": layout.closing(key), "call": layout.to_call(key, name, keys[0])}
        if missing:
            pieces["key"] = layout.to_key(key, missing[0])
        if key.kind in ("texts", "numbers"):
            pieces["item"] = separator = layout.to_item(key)
            value = value.rpartition(separator)[2] if separator else value
        overlaps = {joint: _overlap(value, piece) for joint, piece in pieces.items()}
        if num_done := max(overlaps.values()):
            for joint, piece in pieces.items():
                if overlaps[joint] == num_done:
                    found = traits.Joins(joint, True, owed), traits.LeavesUnused(joint, True, *left)
                    yield Candidate(found, piece[num_done:])
            return "between", None
        kind = _KINDS.get(key.kind, "text")
        if ending := (yield from self._values(key, kind, value, unused.get(kind, []), output)):
            for joint, piece in pieces.items():
                yield Candidate(
                    (traits.Joins(joint, False, owed), traits.LeavesUnused(joint, False, *left), ending), piece
                )
        return "value" if value else "start", kind

    def _values(
        self, key: Key, kind: Kind, value: bytes, unused: list[tuple[bytes, int]], output: bytes
    ) -> Generator[Candidate, None, Trait | None]:
        """Candidates for the rest of `value`. Returns the trait of ending it here, once it has begun."""
        is_begun, is_long = bool(value), len(value) >= REACH
        if kind == "flag" and not value:
            yield Candidate((traits.SaysTrue(),), b"true")
        for place, usual in enumerate(key.usual_values):
            if usual.startswith(value) and usual != value:
                is_asked = usual.lower() in self._folded and not _has_value(output, usual)
                yield Candidate((traits.Usual(is_begun, place == 0, is_asked),), usual[len(value) :])
        stems = [at for stem in _WORD.findall(key.name.lower()) if (at := self._folded.find(stem)) >= 0]
        fitting = [(text, at) for text, at in unused if text.startswith(value) and text != value]
        for rank, (text, at) in zip(_COUNTS, fitting, strict=False):
            near = traits.NearKey(kind, is_begun, any(-10 < at - stem < 25 for stem in stems))
            yield Candidate((traits.Mentioned(kind, is_begun, rank), near), text[len(value) :])
        if not value:
            return None
        if kind == "number":
            return traits.EndsNumber(any(text == value for text, _ in self._mentions[kind]), bool(fitting))
        end = self._words.find((b"" if is_long else b" ") + value[-REACH:].lower().translate(_MARKS_AS_SPACES))
        if end < 0:
            return traits.EndsText(kind, None, False)
        end += REACH - 1 if is_long else len(value)
        following = self._question[end : end + REACH]
        yield Candidate((traits.Copies(_beginning(following), is_long),), following)
        return traits.EndsText(kind, _beginning(following), is_long)


def _last_message(sequence: Sequence) -> bytes:
    """The end of the last stretch of the prompt between control tokens that is longer than a role's name."""
    vocabulary = sequence.vocabulary
    for is_special, tokens in itertools.groupby(reversed(sequence.prompt.token_ids), vocabulary.is_special):
        text = b"".join(
            reversed([vocabulary.token_bytes(token) for token in itertools.islice(tokens, MAX_QUESTION // 3)])
        )
        if not is_special and len(text) > 16:
            return text[-MAX_QUESTION:]
    return b""


def _longest_match(output: bytes, source: bytes) -> tuple[Length | None, int]:
    """The length, of the longest end of `output` in `source`, and where it ends there last."""
    best, end = None, len(source)
    for length in _LENGTHS:
        if length > len(output) or (at := source.rfind(output[-length:], 0, end)) < 0:
            break
        best, end = length, at + length
    return best, end


def _overlap(text: bytes, piece: bytes) -> int:
    """How much of the start of `piece` the text ends with."""
    end = len(piece)
    while text and (end := piece.rfind(text[-1:], 0, end)) >= 0:
        if text.endswith(piece[: end + 1]):
            return end + 1
    return 0


def _has_value(output: bytes, text: bytes) -> bool:
    """Whether `text` stands in the output as a whole, finished value."""
    at = -1
    while (at := output.find(text, at + 1)) >= 0:
        before, after = output[at - 1 : at], output[at + len(text) : at + len(text) + 1]
        if after and not (before.isalnum() or after.isalnum() or b"." in (before, after)):
            return True
    return False


def _beginning(text: bytes) -> Next:
    if text[:1] == b" ":
        return "name" if text[1:2].isupper() else "word"
    return "letter" if text[:1].isalnum() else "mark"

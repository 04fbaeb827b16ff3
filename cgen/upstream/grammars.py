"""The two grammars that go to the server: for a whole turn, and for the next token of one that has begun."""

import contextlib
from dataclasses import replace

import numpy as np

from cgen.checkpoint.tokenizer import Tokenizer
from cgen.core.sequence import Sequence
from cgen_grammars import Constraint, RequestError, Vocabulary
from cgen_grammars.cache import remembered
from cgen_grammars.mask import export_grammar
from cgen_grammars.mask.grammar import NO_FORCING, build_grammar


class TurnGrammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._identity = tokenizer, object()
        # The model's files may name stop tokens that its dialect does not.
        self._stop_tokens = tuple(vocabulary.token_bytes(token).decode() for token in vocabulary.stop_ids)

    def of(self, sequence: Sequence) -> str | None:
        """None if it is past the limits that servers leave llguidance with."""
        dialect, turn = sequence.prompt.dialect, sequence.masked_turn

        def export() -> str | None:
            with contextlib.suppress(RequestError):
                return export_grammar(replace(dialect, stop_tokens=self._stop_tokens), turn, self._tokenizer)
            return None

        with contextlib.suppress(RequestError):
            return remembered((self._identity, dialect, build_grammar(dialect, turn)[0]), export)
        return None


def next_token_grammar(constraint: Constraint, vocabulary: Vocabulary) -> str:
    """One token that the mask allows, and then any. A server cannot start a turn's grammar in its middle."""
    mask = np.empty(vocabulary.num_mask_words, np.int32)
    constraint.fill_mask(mask)
    is_allowed = np.unpackbits(mask.view(np.uint8), count=vocabulary.size, bitorder="little")
    runs = np.flatnonzero(np.diff(is_allowed, prepend=0, append=0)).reshape(-1, 2).tolist()
    allowed = ",".join(f"{start}-{end - 1}" for start, end in runs)
    return f"{NO_FORCING}start: <[{allowed}]> <[0-{vocabulary.size - 1}]>*"

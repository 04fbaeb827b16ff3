"""Feed one stream's tokens to a sequence, for as long as the two write the same text."""

import asyncio

from cgen.core.sample import Pick
from cgen.core.sequence import Sequence

_CHECK_SECONDS = 0.002  # between looks at a slow check


class Follower:
    """The stream goes on from `sequence.tokens[:start]`. No token is taken on trust: cgen's own mask judges each."""

    def __init__(self, sequence: Sequence, start: int) -> None:
        self._sequence, self._vocabulary = sequence, sequence.vocabulary
        self._ahead = self._vocabulary.spell(sequence.tokens[start:])  # forced text that the server has yet to write
        self._premise = self._current_premise()

    async def take(self, pick: Pick) -> bool:
        """Whether the stream is of further use."""
        constraint, vocabulary = self._sequence.constraint, self._vocabulary
        if pick.token >= vocabulary.size:  # logits may be wider than the tokenizer
            return False
        if pick.token in vocabulary.stop_ids:
            return not self._ahead and (not constraint or constraint.may_stop) and await self._commit(pick)
        if not self._ahead:
            return (not constraint or constraint.num_allowed([pick.token]) == 1) and await self._commit(pick)
        # The server may cut forced text into other tokens, and the last may reach past its end.
        text, ahead = vocabulary.token_bytes(pick.token), self._ahead
        if not (ahead.startswith(text) or text.startswith(ahead)):
            return False
        self._ahead = ahead[len(text) :]
        for token in vocabulary.encode(text[len(ahead) :]):
            if not await self.take(pick._replace(token=token)):
                return False
        return True

    async def _commit(self, pick: Pick) -> bool:
        sequence, end = self._sequence, len(self._sequence.tokens) + 1
        sequence.commit(pick)
        while check := sequence.check:
            if check.done():
                sequence.resume()
            else:
                await asyncio.sleep(_CHECK_SECONDS)
        self._ahead = self._vocabulary.spell(sequence.tokens[end:])
        return not sequence.is_finished and self._current_premise() == self._premise

    def _current_premise(self) -> object:
        """Going back voids a stream. So does the end of a call that was drawn more freely than what follows it."""
        return len(self._sequence.rewinds), self._sequence.draw()._replace(key=(0, 0, 0))

"""What the engine reads of a transformers tokenizer, in a form that loads without transformers."""

from dataclasses import dataclass
from typing import Any, Self

import tokenizers

from cgen_grammars.mask.vocabulary import Spellings, backend_of


@dataclass(frozen=True)
class Tokenizer:
    """All but `spellings` are as in transformers."""

    backend_tokenizer: tokenizers.Tokenizer
    chat_template: str | dict[str, str] | None
    special_tokens_map: dict[str, Any]
    eos_token_id: int | None
    spellings: Spellings
    response_template: dict[str, Any] | None = None

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        backend, special_tokens = backend_of(tokenizer), dict(tokenizer.special_tokens_map)
        last = Spellings.of(backend), getattr(tokenizer, "response_template", None)
        return cls(backend, tokenizer.chat_template, special_tokens, tokenizer.eos_token_id, *last)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: index for index, token in self.backend_tokenizer.get_added_tokens_decoder().items()}

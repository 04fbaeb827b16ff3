"""Guesses at a sequence's next tokens, which the same pass then checks. They save time and change no token."""

from cgen.draft.drafter import Draft, Drafter

__all__ = ["Draft", "Drafter"]

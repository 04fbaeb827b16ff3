"""How likely each guess is: a log-linear model over the traits of its candidates, which learns as it is used."""

import functools
import json
import math
from pathlib import Path

from cgen.draft.traits import Trait, all_traits

WEIGHTS_FILE = Path(__file__).with_name("weights.json")  # written by bench/tune_drafts.py
Guesses = dict[int, list[Trait]]  # each guessed token, with the traits of all its candidates


@functools.cache
def _starting_weights() -> dict[Trait, float]:
    """The file leaves out zeros. A name in it that is no trait's is an error."""
    traits = {repr(trait): trait for trait in all_traits()}
    stored = {traits[name]: weight for name, weight in json.loads(WEIGHTS_FILE.read_bytes()).items()}
    return dict.fromkeys(traits.values(), 0.0) | stored


class Scorer:
    def __init__(self, weights: dict[Trait, float] | None = None, rate: float = 0.02) -> None:
        self.weights, self._rate = weights or _starting_weights().copy(), rate

    def chances(self, guesses: Guesses) -> dict[int, float]:
        """What is missing to 1 is the chance of a token that no candidate begins with."""
        odds = {
            token: math.exp(min(30, sum(map(self.weights.__getitem__, traits)))) for token, traits in guesses.items()
        }
        total = 1 + sum(odds.values())
        return {token: each / total for token, each in odds.items()}

    def learn(self, guesses: Guesses, picked: int) -> None:
        for token, chance in self.chances(guesses).items():
            for trait in guesses[token]:
                self.weights[trait] += self._rate * ((token == picked) - chance)

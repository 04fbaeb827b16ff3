"""How likely each guess is: a log-linear model over the traits of its clues, which goes on learning as it is used."""

import json
import math
from collections import defaultdict
from pathlib import Path

WEIGHTS_FILE = Path(__file__).with_name("weights.json")  # written by bench/tune_drafts.py
Guesses = dict[int, list[str]]  # each guessed token, with the traits of all the clues to it


class Odds:
    def __init__(self, rate: float = 0.02) -> None:
        self.weights = defaultdict(float, json.loads(WEIGHTS_FILE.read_bytes()))
        self.rate = rate

    def chances(self, guesses: Guesses) -> dict[int, float]:
        """What is missing to 1 is the chance of a token that no clue names."""
        odds = {
            token: math.exp(min(30, sum(map(self.weights.__getitem__, traits)))) for token, traits in guesses.items()
        }
        total = 1 + sum(odds.values())
        return {token: each / total for token, each in odds.items()}

    def learn(self, guesses: Guesses, picked: int) -> None:
        for token, chance in self.chances(guesses).items():
            for trait in guesses[token]:
                self.weights[trait] += self.rate * ((token == picked) - chance)

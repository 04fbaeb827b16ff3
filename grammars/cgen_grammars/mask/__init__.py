"""From a dialect and a turn to the tokens that may come next."""

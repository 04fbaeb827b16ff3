"""From a dialect and a turn to the tokens that may come next."""

from cgen_grammars.mask.constraint import Constraint
from cgen_grammars.mask.export import export_grammar
from cgen_grammars.mask.unmasked import unmasked_keywords
from cgen_grammars.mask.vocabulary import Vocabulary, backend_of, stop_ids

__all__ = ["Constraint", "Vocabulary", "backend_of", "export_grammar", "stop_ids", "unmasked_keywords"]

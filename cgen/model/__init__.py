"""From a checkpoint to a runner, which takes a Batch to logits."""

from cgen.model.load import load_runner
from cgen.model.runner import Runner

__all__ = ["Runner", "load_runner"]

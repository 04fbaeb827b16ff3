"""From a checkpoint to a runner, which takes a Batch to logits."""

from cgen.model.checkpoint import Checkpoint
from cgen.model.load import load_runner
from cgen.model.runner import AnyRunner, Runner

__all__ = ["AnyRunner", "Checkpoint", "Runner", "load_runner"]

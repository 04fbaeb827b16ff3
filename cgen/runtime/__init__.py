"""The one thread that runs all requests: its queue, its scheduler and its step."""

from cgen.runtime.loop import Loop
from cgen.runtime.many import run_all
from cgen.runtime.scheduler import Scheduler
from cgen.runtime.worker import Job, Load, LoopWorker, Worker, require_unforked, start_check

__all__ = ["Job", "Load", "Loop", "LoopWorker", "Scheduler", "Worker", "require_unforked", "run_all", "start_check"]

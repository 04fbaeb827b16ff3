from cgen.bench.report.intervals import *  # noqa: F403

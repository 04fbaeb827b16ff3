from cgen.bench.report.summary import *  # noqa: F403

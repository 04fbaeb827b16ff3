from cgen.bench.report.tables import *  # noqa: F403

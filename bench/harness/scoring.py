from cgen.bench.scoring import *  # noqa: F403

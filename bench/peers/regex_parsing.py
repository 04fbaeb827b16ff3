from cgen.bench.regex_parsing import *  # noqa: F403

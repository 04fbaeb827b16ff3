"""Verdicts on everyday conversations. Other figures, tables and the plot come from `cgen.bench.report`."""

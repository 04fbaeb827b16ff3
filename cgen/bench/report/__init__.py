"""Outcomes as figures, tables and a plot."""

"""A module of transformers, filled with weights that run on cgen's kernels."""

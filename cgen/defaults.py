"""Settings that the command line shows before anything heavy is imported."""

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

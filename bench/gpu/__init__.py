"""The GPU benchmark, on a random Llama. Run it with `make gpu-bench`."""

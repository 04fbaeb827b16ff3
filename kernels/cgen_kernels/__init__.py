"""Matrix products and attention for a CPU or a GPU. `backend` declares them, and `types` holds their arguments."""

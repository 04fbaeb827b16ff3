"""Which path is right for a model: by its config, by its calls of attention, and by a trial."""

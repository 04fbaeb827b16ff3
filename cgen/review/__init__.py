"""Whether a call is what the user and the model meant, and how the model is asked again when it is not."""

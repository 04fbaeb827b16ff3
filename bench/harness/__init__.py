"""What runs, times and scores the sides of a benchmark."""

"""What narrow arithmetic costs in accuracy, on real weights: `python -m tools.accuracy`."""

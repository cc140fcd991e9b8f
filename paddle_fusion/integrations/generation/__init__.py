"""Runs the `generate` method of PaddleX and PaddleFormers models on our engine."""

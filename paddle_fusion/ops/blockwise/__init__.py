"""Attention in pure Paddle, a block of queries at a time."""

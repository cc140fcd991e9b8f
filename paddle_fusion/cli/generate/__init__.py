"""Answers a prompt about each image, and each page of a PDF or TIFF, with a vision-language model."""

from pathlib import Path

# By Stefan van der Walt, who released it under CC0. It comes from scikit-image.
SAMPLE_IMAGE = Path(__file__).with_name("chelsea.png")
SAMPLE_QUESTION = "What animal is this?"

"""Computes a PaddleFormers model's training loss without materialising the logits."""

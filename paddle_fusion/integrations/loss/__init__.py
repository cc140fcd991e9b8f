"""Training a PaddleFormers model without its logits."""

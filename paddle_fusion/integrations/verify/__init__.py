"""Verifies that a fused implementation matches a layer's forward, and guards against later changes."""

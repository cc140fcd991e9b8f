"""Fused implementations of layers (`Form`s), and the rules that describe a layer to `patch`."""

"""What a layer may compute, in fused operators, and the rules that describe a layer to `patch`."""

"""bfloat16 and int8 arithmetic beside float32 and the peers: `python -m tools.benchmarks.matrix_units`."""

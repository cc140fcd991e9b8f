"""Building and loading the compiled kernels and their Paddle binding."""

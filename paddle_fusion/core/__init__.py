"""Infrastructure shared by all operators: dispatch, devices, threads, checks and tensor utilities."""

"""What the tests, `info`, `check` and `bench` share. Not part of the public interface.

`cases` and `reference` need only NumPy when this folder is loaded under another name, as the CUDA harness
does. So they, and all that they import, use relative imports and take Paddle from `framework`.
"""

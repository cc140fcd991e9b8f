"""Test cases and references shared by the tests, `info`, `check` and `bench`. Not a public interface.

`cases` and `reference` need only NumPy when this folder is imported under another name, as the CUDA harness
does. So they, and all that they import, use relative imports and get Paddle from `framework`.
"""

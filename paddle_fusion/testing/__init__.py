"""What the tests, `check` and `bench` share. Not part of the public interface."""

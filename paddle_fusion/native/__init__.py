"""Building and loading the native libraries."""

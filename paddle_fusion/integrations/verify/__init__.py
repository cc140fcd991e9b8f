"""Accounts for the code that a fused form skips, guards what that code reads, and confirms the form."""

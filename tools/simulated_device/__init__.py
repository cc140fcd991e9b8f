"""Devices that exist only in host memory, for testing the accelerator backends without hardware."""

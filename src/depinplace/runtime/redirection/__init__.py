"""Runs code that was written for a GPU on the CPU, so that it shares and copies tensors as it would there."""

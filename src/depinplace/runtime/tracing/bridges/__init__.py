"""Ways past the writes that PyTorch refuses, so that one run finds every fault."""

"""Which names may show the same memory, and who may see a write."""

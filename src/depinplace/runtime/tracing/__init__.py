"""Notes saves and writes, and gives backward the values that forward saw. It never imports `reference`."""

"""Gathers what the rules need to know about a fault: names, layers and the training loop."""

"""What the statements of a training loop do to parameters and gradients, and so which of them may move."""

"""The interpreter's side: patches that undo themselves, stack frames, and the trace function."""

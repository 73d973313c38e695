"""What a name may be, and where a function or a layer may be called, anywhere in the project."""

"""What the operating system does for a run: keeps it from the real files, and ends all of its processes."""

"""Edited sources for a run, and a view of the files where the operating system offers none."""

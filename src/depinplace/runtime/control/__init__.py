"""Steers a run: where it stops, its seeds, its devices, and which lines it has reached."""

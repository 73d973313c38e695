"""Starts each kind of program in this process: an entry, a script, a notebook, or a live block."""

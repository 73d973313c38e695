"""A parsed file or notebook cell, the project around it, and changes to its text."""

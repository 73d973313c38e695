"""Chooses among the rules' edits, and verifies them against the reference. Private."""

"""Real arguments and inputs from the project, for a module that only makes sense inside its network.

`files` reads the project and `networks` finds what builds the class. `own_calls` turns a call in the source into
flag text. `recording` notes what a network gives the class, `spelling` writes that down, and `asking` tries each.
"""

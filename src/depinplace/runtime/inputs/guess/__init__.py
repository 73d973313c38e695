"""The search for the arguments and inputs that the user left out.

A first candidate comes from names and from the source (`parameters`, `survey`, `first_inputs`). It is built and
called (`trial`, `watcher`). Each failure suggests changes, called moves (`init_moves`, `argument_moves`,
`input_moves`), and `frontier` picks the next. `search` runs that loop until a candidate runs or the `budget`
is spent, and `polish` then improves the one that ran.
"""

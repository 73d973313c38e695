"""The search for constructor arguments and inputs, when `--init` and `--input` leave them out."""

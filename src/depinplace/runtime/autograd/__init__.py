"""Backward and step events, the graph, and all the private torch API that the runtime uses."""

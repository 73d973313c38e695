"""Records a run's values, and compares another run with them. It never imports `tracing`."""

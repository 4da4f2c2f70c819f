"""One module per command, each with a `run_<command>(config)` function."""

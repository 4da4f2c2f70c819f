"""User-facing output: progress bars, terminal summaries and HTML reports."""

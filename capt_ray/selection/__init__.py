"""Row selection: ranking criteria, label noise estimation and diagnostics."""

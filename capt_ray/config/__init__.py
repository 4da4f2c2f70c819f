"""Options of every command, and their parsing."""

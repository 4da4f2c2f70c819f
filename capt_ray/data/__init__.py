"""Reading, writing and splitting of rows, item catalogues and preference events."""

"""Block inference, in-process recommenders and model export."""

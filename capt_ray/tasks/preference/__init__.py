"""The preference task, which predicts whether a user will like an item."""

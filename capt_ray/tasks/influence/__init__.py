"""Gradient-based criteria, which compare the gradient of a row with those of the validation rows."""

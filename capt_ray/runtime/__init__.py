"""Runs training and inference on Ray or in process."""

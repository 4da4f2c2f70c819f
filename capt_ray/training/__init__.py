"""The DeepSpeed training loop that each rank runs."""

"""The recommend task: score items by the inner product of a context's query vector and the item vectors."""

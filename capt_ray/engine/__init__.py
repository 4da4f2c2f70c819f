"""Task-independent execution of language models on batches of token sequences."""

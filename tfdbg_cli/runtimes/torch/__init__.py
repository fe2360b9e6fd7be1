"""PyTorch, forward and backward."""

"""PyTorch: torch.library registration modules."""

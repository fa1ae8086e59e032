"""Registration of ops with torch.library."""

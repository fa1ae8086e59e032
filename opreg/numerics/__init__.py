"""The values of each dtype, and their representation in NumPy arrays."""

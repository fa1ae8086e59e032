"""The backends that come with opreg."""

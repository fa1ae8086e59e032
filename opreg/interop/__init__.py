"""Registration of ops with other frameworks."""

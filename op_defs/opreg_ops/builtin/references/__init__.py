"""The NumPy references and verifiers of the builtin dialect, by op family."""

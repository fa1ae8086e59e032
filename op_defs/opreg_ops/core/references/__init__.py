"""The NumPy references and verifiers of the core dialect, by op family."""

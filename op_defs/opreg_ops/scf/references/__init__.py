"""The NumPy references and verifiers of the scf dialect, by op family."""

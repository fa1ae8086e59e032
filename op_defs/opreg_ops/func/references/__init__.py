"""The NumPy references and verifiers of the func dialect, by op family."""

"""The NumPy references and verifiers of the ccl dialect, by op family."""

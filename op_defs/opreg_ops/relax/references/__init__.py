"""The NumPy references and verifiers of the relax dialect, by op family."""

"""The NumPy references and verifiers of the arith dialect, by op family."""

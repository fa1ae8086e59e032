"""The NumPy references and verifiers of the tensor dialect, by op family."""

"""The NumPy references and verifiers of the ge dialect, by op family."""

"""The NumPy references and verifiers of the shard dialect, by op family."""

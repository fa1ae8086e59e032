"""The torch kernels of the shard dialect, by op family."""

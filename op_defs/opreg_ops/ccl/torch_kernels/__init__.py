"""The torch kernels of the ccl dialect, by op family."""

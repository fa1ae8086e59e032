"""The torch kernels of the relax dialect, by op family."""

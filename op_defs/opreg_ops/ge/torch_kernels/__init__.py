"""The torch kernels of the ge dialect, by op family."""

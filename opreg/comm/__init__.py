"""Collective communication: the communicator, its rendezvous, and the engines that run ranks."""

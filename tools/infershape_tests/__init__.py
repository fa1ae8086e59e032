"""Runs the InferShape unit tests of a CANN tree in opreg's C++ evaluator."""

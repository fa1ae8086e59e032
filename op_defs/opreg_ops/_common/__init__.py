"""Helpers that the references and kernels of several op families share."""

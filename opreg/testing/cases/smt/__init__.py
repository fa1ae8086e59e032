"""Solves the contract of an op exactly, with z3."""

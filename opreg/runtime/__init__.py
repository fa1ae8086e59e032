"""Ops as Python functions: their call path, backends, nodes and generated source."""

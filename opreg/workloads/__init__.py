"""Workload files, and the binding of their calls to ops."""

from opreg.workloads.files import read_workloads, write_workloads

__all__ = ["read_workloads", "write_workloads"]

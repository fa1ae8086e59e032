"""MLIR's generic form: its printer and its parser."""

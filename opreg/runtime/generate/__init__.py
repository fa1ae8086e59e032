"""Source generators for op functions and op classes."""

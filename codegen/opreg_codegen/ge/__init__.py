"""The formats of CANN's Graph Engine."""

"""Definition front ends (YAML, decorators, readers). Each produces an `OpSpec`."""

"""Graph data structures: nodes, values, blocks and their effects."""

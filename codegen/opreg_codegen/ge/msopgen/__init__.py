"""The JSON from which msopgen generates an operator project."""

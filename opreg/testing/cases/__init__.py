"""Generation of conformance cases from an op's contract."""

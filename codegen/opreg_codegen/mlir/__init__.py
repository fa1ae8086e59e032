"""MLIR: reads TableGen, and writes ODS and IRDL."""

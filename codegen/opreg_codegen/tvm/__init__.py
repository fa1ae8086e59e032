"""TVM: the C++ headers that declare the attrs of its ops."""

"""The backward functions of the `relax` ops, in torch. They serve every backend."""

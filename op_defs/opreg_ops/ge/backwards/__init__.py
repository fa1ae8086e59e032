"""The backward functions of the `ge` ops, in torch. They serve every backend."""

"""What the compiler makes of the kernels, for cards that are not at hand."""

"""Where the FLOPs and bytes of a function and its backward pass go."""

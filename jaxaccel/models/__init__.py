"""Models in Flax NNX that call the kernels directly."""

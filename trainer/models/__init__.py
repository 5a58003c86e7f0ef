"""The networks as Keras layers, and their kernels for CPUs."""

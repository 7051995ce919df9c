"""Devices and hosts. JAX's runtime and XLA's partitioner do the work, and this folder tells them where things go."""

"""The maths of Gaussian-process activations. Nothing here imports Lightning."""

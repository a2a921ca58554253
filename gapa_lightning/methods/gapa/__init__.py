"""Gaussian-process activations: from a traced forward pass to a raw variance."""

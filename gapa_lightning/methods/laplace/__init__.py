"""Laplace approximations from laplace-torch, as a third source of a raw variance."""

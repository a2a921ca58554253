"""The three ways to get a raw variance: GAPA, the NNGP and Laplace."""

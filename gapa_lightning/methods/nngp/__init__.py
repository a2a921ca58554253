"""The Gaussian process of an infinitely wide network: its kernel, Cholesky factor and posterior."""

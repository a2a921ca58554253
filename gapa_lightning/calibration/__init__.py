"""From a raw variance to a prediction. GAPA, the NNGP and Laplace all end here."""

"""From rows and their raw variances to a prediction. GAPA, the NNGP and Laplace all end here."""

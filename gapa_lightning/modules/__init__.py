"""LightningModules. The public ones are exported by the package itself."""

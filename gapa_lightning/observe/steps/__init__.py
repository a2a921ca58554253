"""Following a project's own steps, to find what its model is called with and what that is compared with."""

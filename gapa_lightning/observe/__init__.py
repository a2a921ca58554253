"""Looking at a user's loaders, model and steps without changing them."""

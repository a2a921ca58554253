"""Reading a user's loaders, and finding the inputs and the target in a batch by its form."""

"""Reading a user's batches and targets, sampling them, and sharing results between ranks."""

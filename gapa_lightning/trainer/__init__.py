"""What the callbacks and modules both need from a running Trainer."""

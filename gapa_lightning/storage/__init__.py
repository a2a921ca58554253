"""Files, the schemas of what they hold, and migrations from released versions."""

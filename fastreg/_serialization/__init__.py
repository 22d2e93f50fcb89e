"""The JSON format and the pickle state of stored objects."""

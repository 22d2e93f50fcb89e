"""The records that describe a model and its solution. Nothing here reads rows."""

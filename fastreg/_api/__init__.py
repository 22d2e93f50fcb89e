"""The public functions, which validate options and connect the lower layers."""

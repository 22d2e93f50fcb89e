"""Dense linear algebra on p x p matrices."""

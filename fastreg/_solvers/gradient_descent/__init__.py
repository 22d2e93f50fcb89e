"""Full-batch and mini-batch gradient descent."""

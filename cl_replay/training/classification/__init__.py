"""What `Classifier` is made of."""

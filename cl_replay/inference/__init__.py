"""Using a trained classifier: predictions, verdicts and exported files."""

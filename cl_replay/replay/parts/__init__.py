"""What a method's parts are given, and what is recorded for them."""

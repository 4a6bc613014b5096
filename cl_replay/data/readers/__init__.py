"""Reading folders, arrays and PyTorch data sets, as people have saved them."""

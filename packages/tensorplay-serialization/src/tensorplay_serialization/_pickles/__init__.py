"""Reading and writing the pickles inside PyTorch and Paddle files."""

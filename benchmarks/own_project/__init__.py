"""An ordinary PyTorch project in `runner`, in a plain loop, and in Lightning."""

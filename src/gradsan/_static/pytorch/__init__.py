"""What PyTorch does to a graph, as far as the source of its caller can tell."""

"""The library's operations on PyTorch's tensors."""

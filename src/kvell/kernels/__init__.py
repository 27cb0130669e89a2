"""Kernels on torch tensors, shared by the PyTorch back end and `kvell.ops`. They trust their arguments.

`cuda` has them in Triton, and `plain` has those that the back end needs in PyTorch alone.
"""

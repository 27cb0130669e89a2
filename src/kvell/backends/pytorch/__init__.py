"""Runs a program in PyTorch: on a GPU with Triton kernels, or on the CPU with plain ones."""

"""Handles users' tensors, as numpy arrays and in .npy and .npz files."""

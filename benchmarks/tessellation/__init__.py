"""What each mix of instructions gains over the homogeneous cover."""

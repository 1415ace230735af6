"""All that knows Numba's insides. Other code uses `sbq_torch.jit`."""

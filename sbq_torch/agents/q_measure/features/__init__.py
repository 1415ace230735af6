"""The measures in the kernel's feature space."""

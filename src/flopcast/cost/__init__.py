"""Program x sizes x system -> BlockCost: kernels, collectives and their overlap."""

"""From a JAX function or a PyTorch module to a list of calls, and from those to a model. Nothing here has a price."""

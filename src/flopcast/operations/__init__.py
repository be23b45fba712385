"""Single operations: kernels, collectives, a sharded product, an LSTM step. They use the costs that runs use."""

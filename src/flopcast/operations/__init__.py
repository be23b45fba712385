"""Single operations: a linear layer, attention, experts, a collective. They use the costs that runs use."""

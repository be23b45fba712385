"""From block costs to a training step: pipelines, ZeRO, the optimizer and memory."""

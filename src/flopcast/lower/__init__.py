"""Graph + Layout -> Program: sharding, fusion, the backward pass and recomputation."""

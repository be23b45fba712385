"""Job -> Prediction."""

"""Results as text. Reads results and computes nothing."""

"""Networks as ops over named dimensions. Nothing here knows about devices."""

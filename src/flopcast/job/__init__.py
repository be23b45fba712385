"""The validated input: its schema, its readers and quantities such as 8k."""

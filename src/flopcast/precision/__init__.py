"""Number formats, and the recipes that put them to work in linear layers."""

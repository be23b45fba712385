"""From a preset, a config.json or a hub id to graphs."""

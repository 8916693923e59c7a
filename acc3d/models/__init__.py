"""Network definitions and checkpoint loaders."""

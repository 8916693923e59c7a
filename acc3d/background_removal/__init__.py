"""Background removal: computing an alpha channel that marks the object in an image."""

"""Reconstruction from the views of any rig, with or without normal maps."""

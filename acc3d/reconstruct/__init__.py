"""Reconstruction of a textured mesh from 12 views."""

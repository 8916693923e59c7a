"""Mesh loading, and rendering by ray casting."""

"""The quality benchmark for predicted views and meshes."""

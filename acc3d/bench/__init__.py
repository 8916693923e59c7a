"""Latency, FLOPs and peak memory of the full-size model, compared with the authors' pipeline."""

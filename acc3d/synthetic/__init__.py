"""Procedurally generated training shapes."""

"""Training objectives. Each module defines the objective of one stage."""

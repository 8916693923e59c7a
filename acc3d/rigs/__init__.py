"""Camera rigs. A module-level `Rig` in any module of this package is registered under its name."""

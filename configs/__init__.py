"""The training presets, installed as `acc3d.presets`."""

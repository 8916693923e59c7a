"""Level orthographic views of an object's four sides, as on a character sheet, and the same with its top and bottom."""

from acc3d.rigs.base import Camera, Rig

SIDE_CAMERAS = (Camera("front", 0), Camera("right", 90), Camera("back", 180), Camera("left", 270))

TURNAROUND_RIG = Rig("turnaround", SIDE_CAMERAS)
# The object's front is at the lower edge of the top view, and at the upper edge of the bottom view.
CUBE_RIG = Rig("cube", (*SIDE_CAMERAS, Camera("top", 0, 90), Camera("bottom", 0, -90)))

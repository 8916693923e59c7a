"""Contract tests for backbones and objectives. Each check raises `AssertionError`, and needs no test framework."""

from acc3d.testing.backbones import BACKBONE_CHECKS, check_backbone
from acc3d.testing.exports import check_standalone_exports
from acc3d.testing.objectives import OBJECTIVE_CHECKS, check_objective

__all__ = ["BACKBONE_CHECKS", "OBJECTIVE_CHECKS", "check_backbone", "check_objective", "check_standalone_exports"]

import numpy as np
import pytest

from acc3d import cameras


def test_camera_directions_match_view_names():
    directions = dict(zip(cameras.VIEWS, cameras.ROTATIONS[:, 2], strict=True))
    assert cameras.VIEWS == ("front", "front_right", "right", "back", "left", "front_left")
    sqrt_half = 0.5**0.5
    expected = [(0, 0, 1), (sqrt_half, 0, sqrt_half), (1, 0, 0), (0, 0, -1), (-1, 0, 0), (-sqrt_half, 0, sqrt_half)]
    np.testing.assert_allclose(list(directions.values()), expected, atol=1e-12)


def test_every_camera_is_a_proper_rotation_with_a_level_horizon():
    for azimuth, elevation in np.random.default_rng(0).uniform((0, -89), (360, 89), (50, 2)):
        matrix = cameras.compute_camera_rotation(azimuth, elevation)
        np.testing.assert_allclose(matrix @ matrix.T, np.eye(3), atol=1e-12)
        assert np.linalg.det(matrix) == pytest.approx(1)
        assert matrix[0, 1] == 0 and matrix[1, 1] > 0
        assert np.sign(matrix[2, 1]) == np.sign(elevation)


def test_point_has_same_row_in_every_era3d_view():
    points = np.random.default_rng(0).uniform(-0.5, 0.5, (20, 3))
    rows = [cameras.project_to_pixels(points @ matrix.T, 64)[:, 0] for matrix in cameras.ROTATIONS]
    assert np.ptp(rows, axis=0).max() < 1e-9


def test_pixel_centers_project_to_integer_coordinates():
    centers = cameras.compute_pixel_centers(8)
    diagonal = np.stack([centers, -centers, np.zeros(8)], axis=1)
    np.testing.assert_allclose(cameras.project_to_pixels(diagonal, 8), np.arange(8)[:, None].repeat(2, 1), atol=1e-12)


def test_z_up_conversion_is_proper_rotation():
    assert np.linalg.det(cameras.Z_UP_TO_Y_UP) == pytest.approx(1)
    assert (cameras.Z_UP_TO_Y_UP @ (0, 0, 1)).tolist() == [0, 1, 0]
    assert (cameras.Z_UP_TO_Y_UP @ (0, -1, 0)).tolist() == [0, 0, 1]


def test_normals_round_trip_through_uint8():
    normals = np.random.default_rng(0).uniform(-1, 1, (100, 3))
    encoded = np.rint(cameras.encode_normals(normals) * 255).astype(np.uint8)
    np.testing.assert_allclose(cameras.decode_normals(encoded), normals, atol=1 / 255 + 1e-6)


def test_pose_target_is_radians_and_relative_focal_length():
    assert cameras.compute_pose_target(90, 48) == pytest.approx((np.pi / 2, 0.5))
    assert cameras.compute_pose_target(0, None) == (0, 0)

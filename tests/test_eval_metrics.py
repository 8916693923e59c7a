"""Each benchmark metric, against a known expected value."""

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from acc3d.cameras import compute_camera_rotation, decode_normals
from acc3d.evaluate import syncdreamer
from acc3d.evaluate.alignment import align_images, align_scene
from acc3d.evaluate.protocol import Case, Protocol, Scan
from acc3d.metrics import image_metrics, mesh_metrics, networks
from acc3d.metrics.statistics import compute_ci95_half_width, compute_kernel_distance
from acc3d.render.raycast import Scene
from acc3d.render.rigs import fit_to_level_rig
from acc3d.synthetic.shapes import generate_shape

CPU = torch.device("cpu")


def create_box(extents=(1, 1, 1), center=(0, 0, 0)):
    return trimesh.creation.box(extents).triangles + center


def create_sphere(radius):
    return trimesh.creation.icosphere(4, radius).triangles


def test_image_metrics_match_closed_form():
    gray = np.full((2, 16, 16, 3), 102, np.uint8)
    assert image_metrics.compute_psnr(gray, gray) == 100 and image_metrics.compute_ssim(gray, gray) == pytest.approx(1)
    assert image_metrics.compute_psnr(gray + 51, gray) == pytest.approx(-20 * np.log10(0.2))
    assert image_metrics.compute_ssim(gray + 51, gray) == pytest.approx(
        (2 * 0.4 * 0.6 + 1e-4) / (0.4**2 + 0.6**2 + 1e-4)
    )
    assert image_metrics.compute_sample_variance([gray, gray]) == 0
    assert image_metrics.compute_sample_variance([gray, gray + 51]) == pytest.approx(0.2**2 / 2)
    masks = np.array([[1, 1, 0], [0, 0, 0], [0, 0, 0]], bool), np.array([[0, 1, 1], [1, 0, 0], [0, 0, 0]], bool)
    assert image_metrics.compute_iou(*masks).tolist() == [1 / 3, 0, 1]
    frontal_normal, tilted_normal = np.array([[128, 128, 255], [218, 128, 218]], np.uint8)[:, None]
    assert image_metrics.compute_normal_angle(frontal_normal, tilted_normal, np.array([True])) == pytest.approx(
        45, abs=0.5
    )
    assert image_metrics.compute_normal_angle(frontal_normal, frontal_normal, np.array([False])) == 90


@pytest.mark.parametrize(("gap", "expected_fscore"), [(0.01, 1), (0.1, 0)])
def test_concentric_spheres(gap, expected_fscore):
    scores = mesh_metrics.compute_geometry_metrics(create_sphere(0.4 - gap), create_sphere(0.4))
    assert scores["chamfer"] == pytest.approx(gap, rel=0.005)
    assert scores["iou"] == pytest.approx((1 - gap / 0.4) ** 3, abs=0.003)
    assert scores["fscore"] == expected_fscore


def test_shifted_cubes():
    scores = mesh_metrics.compute_geometry_metrics(create_box(center=(0.5, 0, 0)), create_box())
    # The outer face is 1/2 away, the inner one 1/6 on average, and half of each of the other four 1/4.
    assert scores["chamfer"] == pytest.approx((1 / 2 + 1 / 6 + 4 / 8) / 6, rel=0.01)
    assert scores["iou"] == pytest.approx(1 / 3, abs=0.01)
    assert scores["fscore"] == pytest.approx((4 * 0.52 + 1 - 0.96**2) / 6, abs=0.015)


def test_missing_mesh_scores_as_point_and_metrics_ignore_triangulation():
    assert mesh_metrics.compute_geometry_metrics(None, create_sphere(0.4)) == pytest.approx(
        {"chamfer": 0.4, "fscore": 0, "iou": 0}, 0.005
    )
    subdivided = trimesh.creation.box().subdivide().subdivide().triangles
    assert mesh_metrics.compute_geometry_metrics(subdivided, create_box()) == pytest.approx(
        {"chamfer": 0, "fscore": 1, "iou": 1}, abs=1e-4
    )


@pytest.mark.parametrize(
    ("triangles", "expected_volume"),
    [
        (create_box()[:, ::-1], 1),  # inverted winding
        (create_box()[create_box()[..., 1].max(1) > 0], 1),  # with no bottom
        (np.concatenate([create_box(center=(-0.25, 0, 0)), create_box(center=(0.25, 0, 0))]), 1.5),  # overlapping parts
        (np.concatenate([create_box(), create_box((0.5, 0.5, 0.5))[:, ::-1]]), 7 / 8),  # hollow
        (create_box((3, 1, 1)), 2),  # longer than the grid
        (create_box()[:2], 0),  # a planar surface
    ],
)
def test_occupancy_of_defective_meshes(triangles, expected_volume):
    occupied = mesh_metrics.compute_occupancy(triangles + np.array([1, 2, 3]) / 1000, -np.ones(3), np.ones(3), 32)
    assert occupied.mean() * 8 == pytest.approx(expected_volume)


def test_geometry_agrees_with_open3d():
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    torus = trimesh.creation.torus(0.3, 0.1)
    open3d_scene = open3d.t.geometry.RaycastingScene()
    open3d_scene.add_triangles(torus.vertices.astype(np.float32), torus.faces.astype(np.uint32))
    centers = (np.moveaxis(np.indices((24, 24, 24)), 0, -1) + 0.5) / 24 - 0.49
    expected_distances = open3d_scene.compute_distance(centers.astype(np.float32)).numpy().ravel()
    assert mesh_metrics.compute_surface_distances(torus.triangles, centers.reshape(-1, 3)) == pytest.approx(
        expected_distances, abs=5e-4
    )
    occupied = mesh_metrics.compute_occupancy(torus.triangles, np.full(3, -0.49), np.full(3, 0.51), 24)
    assert np.array_equal(occupied, open3d_scene.compute_occupancy(centers.astype(np.float32), nsamples=3).numpy() > 0)


@pytest.mark.parametrize("seed", range(3))
def test_alignment_removes_scale_and_translation(seed):
    rng, protocol = np.random.default_rng(seed), Protocol("level", "level", 64)
    scene = fit_to_level_rig(Scene.from_mesh(generate_shape(seed, 0))).apply_transform(compute_camera_rotation(30))
    ground_truth = protocol.render_images(scene)
    assert np.array_equal(align_images(ground_truth, ground_truth), ground_truth)
    reframed = scene.apply_transform(np.eye(3) * rng.uniform(0.6, 0.9), rng.uniform(-0.04, 0.04, 3))
    scores = protocol.compute_image_metrics(
        align_images(Protocol("level", "level", 160).render_images(reframed), ground_truth), ground_truth
    )
    assert scores["psnr"] > 32 and scores["silhouette_iou"] > 0.96
    assert align_scene(reframed, scene).points == pytest.approx(scene.points)
    assert np.array_equal(align_images(protocol.create_blank_images(), ground_truth), protocol.create_blank_images())


def test_ci95_half_width_uses_student_t():
    assert compute_ci95_half_width([1, 2, 3]) == pytest.approx(4.3027 / 3**0.5, rel=1e-4)
    assert compute_ci95_half_width([1]) is None


def test_kernel_distance_is_jackknife_of_naive_mmd():
    predicted, target = np.random.default_rng(0).normal(size=(2, 5, 3, 4))

    def compute_naive_mmd(objects):
        def compute_mean_kernel(a, b):
            return np.mean([((a[i] @ b[j].T / 4 + 1) ** 3).mean() for i in objects for j in objects if i != j])

        return (
            compute_mean_kernel(predicted, predicted)
            + compute_mean_kernel(target, target)
            - 2 * compute_mean_kernel(predicted, target)
        )

    values = compute_kernel_distance(predicted, target)
    assert values == pytest.approx(
        [
            5 * compute_naive_mmd(range(5)) - 4 * compute_naive_mmd({*range(5)} - {excluded_index})
            for excluded_index in range(5)
        ]
    )
    assert values.mean() == pytest.approx(compute_naive_mmd(range(5)))
    assert compute_kernel_distance(target, target) == pytest.approx(0, abs=1e-12)


def test_kernel_distance_confidence_interval_coverage():
    """For features that take only two values, the population distance has a closed form."""
    rng, covered_count = np.random.default_rng(0), 0
    predicted, target = np.array([0.0, 2.0]), np.array([-1.0, 1.0])
    expected = sum(
        weight * ((a[:, None] * b + 1) ** 3).mean()
        for weight, a, b in [(1, predicted, predicted), (1, target, target), (-2, predicted, target)]
    )
    for _ in range(200):
        values = compute_kernel_distance(rng.choice(predicted, (60, 1, 1)), rng.choice(target, (60, 1, 1)))
        covered_count += abs(values.mean() - expected) < compute_ci95_half_width(values)
    assert 0.88 < covered_count / 200 < 0.99


@pytest.fixture(scope="module")
def chicken_images(shared):
    protocol = syncdreamer.SyncDreamerProtocol("syncdreamer", "level", 256)
    return [protocol.read_images(shared / "gso/syncdreamer-eval" / name) for name in ("chicken-pr", "chicken-gt")]


def test_syncdreamer_example_matches_published_scores(chicken_images):
    assert image_metrics.compute_psnr(*chicken_images) == pytest.approx(25.41, abs=0.005)
    assert image_metrics.compute_ssim(*chicken_images) == pytest.approx(0.8855, abs=0.001)


def test_syncdreamer_cameras_reproduce_published_depth_maps(shared):
    scan = Scan("CHICKEN_NESTING", shared / "gso/native/fuel/CHICKEN_NESTING/meshes/model.obj", "z")
    scene = syncdreamer.SyncDreamerProtocol("syncdreamer", "level", 256).build_ground_truth_scene(Case(scan, 0))
    for view in (0, 3, 10):
        depth = 0.6 + 1.8 / 65535 * np.asarray(
            Image.open(shared / f"gso/syncdreamer-eval/chicken-gt/{view:03d}-depth.png")
        )
        scaled_scene, mask = scene.apply_transform(np.eye(3) / syncdreamer.VIEW_WIDTH), (depth > 0.63) & (depth < 2.37)
        buffers = scaled_scene.render_view(syncdreamer.CAMERAS[view], 256, focal_length=syncdreamer.FOCAL_LENGTH_MM)
        assert image_metrics.compute_iou(buffers.mask[None], mask[None]) > 0.98
        assert np.median(np.abs(1.5 - buffers.depth * syncdreamer.VIEW_WIDTH - depth)[mask & buffers.mask]) < 0.002
    assert (
        mesh_metrics.compute_surface_distances(
            mesh_metrics.get_triangles(scene), syncdreamer.compute_visible_points(scene)[::20]
        ).mean()
        < 3e-4
    )


def test_ground_truth_matches_independent_renderer(shared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shared / "tools")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # leave the reference data's directory unchanged
    reference_renderer, mesh_path = __import__("judge"), shared / "gso/objects/ycb_mustard_bottle.glb"
    reference_renderer.write_views(reference_renderer.load_truth(mesh_path), tmp_path / "reference", 128)
    protocol = Protocol("level", "level", 128)
    protocol.write_ground_truth(Case(Scan("bottle", mesh_path, "y"), 0), tmp_path / "actual")
    scores = protocol.compute_image_metrics(
        protocol.read_images(tmp_path / "reference"), protocol.read_images(tmp_path / "actual")
    )
    assert scores["silhouette_iou"] > 0.985 and scores["normal_degrees"] < 4 and scores["psnr"] > 30


def test_input_copies_face_each_camera():
    input_image = Image.new("RGBA", (32, 32), (10, 20, 30, 255))
    images = Protocol("level", "level", 16).create_input_copies(input_image)
    assert decode_normals(images[[0, 2], 8, 8]) == pytest.approx(np.array([[0, 0, 1], [1, 0, 0]]), abs=0.01)
    assert np.abs(images[6:].astype(int) - (10, 20, 30)).max() <= 1


def load_network_or_skip(name):
    loaded_networks, missing_reasons = networks.load_networks([name], CPU)
    return loaded_networks.get(name) or pytest.skip(
        f"the weights for {name} are not in the Hub's cache: {missing_reasons[name]}"
    )


def test_lpips_matches_reference_implementation(chicken_images):
    lpips, (predicted, target) = load_network_or_skip("lpips"), (images[1:3, ::4, ::4] for images in chicken_images)
    assert lpips(target, target) == 0
    assert lpips(predicted, target) == pytest.approx(0.034109, abs=1e-5)  # from the `lpips` package, net="vgg"


def test_features_distinguish_prediction_from_blank_image(chicken_images):
    extract_features = load_network_or_skip("features")
    (predicted, target) = (images[1, ::4, ::4] for images in chicken_images)
    target_features, predicted_features, blank_features = extract_features(
        np.stack([target, predicted, np.full_like(predicted, 255)])
    )
    assert np.linalg.norm(predicted_features - target_features) < 0.6 * np.linalg.norm(blank_features - target_features)
    assert extract_features(np.stack([predicted, predicted])) == pytest.approx(
        np.stack([predicted_features, predicted_features]), abs=1e-3
    )

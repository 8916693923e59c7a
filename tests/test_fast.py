"""Each optimized block against the reference layers that it replaces."""

import copy
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import interpolate, silu

from acc3d import Acc3DError, Acc3DPipeline
from acc3d.backbones.era3d import Era3DBackbone
from acc3d.bench.flops import count_tflop
from acc3d.bench.networks import DRY_RUN, RANDOM_VAE, REAL_VAE, build_networks
from acc3d.diffusion.samplers import Sampler
from acc3d.images import composite_on_white, crop_and_center_image, open_cutout
from acc3d.models import component_loader, optimized_blocks, transformer, winograd
from acc3d.models.attention import MultiViewBlock
from acc3d.models.chunked_convolution import convolve_in_bands
from acc3d.models.cpu_runtime import BUFFER_POOL, map_chunks
from acc3d.models.latents import decode_latents, encode_images, to_normalized_tensor
from acc3d.training.config import LoraConfig
from acc3d.training.networks import make_student

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded_inference_mode():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def networks():
    """Unoptimized networks that are wide enough for the optimized blocks. Tests modify copies."""
    return build_networks(DRY_RUN, RANDOM_VAE, CPU, torch.float32)


def create_optimized_copy(network):
    network = copy.deepcopy(network)
    optimized_blocks.optimize_blocks(network)
    return network


def create_unet_inputs():
    return torch.randn(12, 8, 8, 8), torch.tensor(500), torch.randn(12, 5, 32), torch.randn(12, 64)


def assert_close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0, check_dtype=False)


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("large_tiles", [False, True])
# Each band layout, with remainders. No tile size divides the last two.
@pytest.mark.parametrize("shape", [(1, 4, 4), (5, 8, 8), (2, 56, 48), (1, 88, 104), (3, 5, 7), (1, 70, 66)])
@pytest.mark.parametrize("widths", [(8, 24), (24, 4)])
def test_banded_convolution_matches_reference(monkeypatch, two_threads, shape, widths, large_tiles, upsample):
    monkeypatch.setattr(winograd, "MIN_LARGE_TILE_COUNT", 0 if large_tiles else 10**6)
    monkeypatch.setattr(BUFFER_POOL, "_take_block", lambda size: np.full(size, 255, np.uint8))  # NaN in any dtype
    conv, norm = nn.Conv2d(*widths, 3, padding=1), nn.GroupNorm(4, widths[0])
    norm.weight.normal_(), norm.bias.normal_()
    x = torch.randn(*shape, widths[0]) + 2
    expected = conv(interpolate(silu(norm(x.movedim(-1, 1).contiguous())), scale_factor=1 + upsample)).movedim(1, -1)
    addend = torch.randn_like(expected)
    actual = convolve_in_bands(x, conv, norm=norm, get_addend=addend.__getitem__, upsample=upsample)
    assert_close(actual, expected + addend, atol=1e-3 if large_tiles else 1e-4)
    assert (actual - expected - addend).std() < 5e-5 * expected.std()
    x, conv, norm = x.bfloat16(), conv.bfloat16(), norm.bfloat16()
    actual = convolve_in_bands(x, conv, norm=norm, upsample=upsample)
    assert actual.dtype == torch.bfloat16
    assert (actual - expected).std() < 0.02 * expected.std()


def test_buffer_is_reused_only_after_its_last_view_is_freed():
    with BUFFER_POOL.activate():
        view = BUFFER_POOL.allocate(4, 1000)[0]
        address = view.data_ptr()
        other = BUFFER_POOL.allocate(4, 1000)
        assert other.data_ptr() != address
        del view
        assert BUFFER_POOL.allocate(3, 1000).data_ptr() == address
    del other
    assert not BUFFER_POOL.idle_blocks


def test_workers_leave_thread_count_unchanged(two_threads):
    with torch.inference_mode():
        values = torch.zeros(4)
        map_chunks(lambda index: values[index].add_(torch.get_num_threads()), range(4))
    assert values.tolist() == [1, 1, 1, 1]
    with ThreadPoolExecutor() as executor:
        assert torch.get_num_threads() == executor.submit(torch.get_num_threads).result() == 2


def test_every_block_of_vae_is_optimized(networks):
    module_types = {type(module) for module in create_optimized_copy(networks.vae).modules()}
    assert module_types.isdisjoint(optimized_blocks.OPTIMIZED_CLASSES)
    assert module_types >= set(optimized_blocks.OPTIMIZED_CLASSES.values())


def test_group_norm_is_accurate_on_nearly_constant_image():
    x = torch.full((1, 256, 256, 8), 30.0)
    x[:, 100:120, 100:120] += torch.randn(20, 20, 8)
    actual = optimized_blocks.FastGroupNorm(2, 8)(x.movedim(-1, 1))
    assert_close(actual, nn.GroupNorm(2, 8).double()(x.movedim(-1, 1).double().contiguous()), atol=2e-4)


def test_subpixel_convolution_is_exact_with_four_ninths_of_flops():
    conv, x = nn.Conv2d(3, 5, 3, padding=1), torch.randn(2, 3, 5, 7)

    def run_optimized():
        return optimized_blocks.convolve_subpixel(x, conv)

    def run_reference():
        return conv(interpolate(x, scale_factor=2))

    assert_close(run_optimized(), run_reference(), atol=1e-6)
    assert count_tflop(run_optimized) / count_tflop(run_reference) == pytest.approx(4 / 9)


@pytest.mark.parametrize(("prompt_width", "prompt_length"), [(None, 3), (6, 3), (6, 1)])
@pytest.mark.parametrize("chunk_size", [1, 80, 1000])
def test_chunked_block_matches_reference_block(monkeypatch, two_threads, chunk_size, prompt_width, prompt_length):
    monkeypatch.setattr(transformer, "TOKEN_CHUNK_SIZE", chunk_size)
    block, x = MultiViewBlock(8, 2, 6, prompt_width), torch.randn(24, 16, 8)
    prompts = torch.randn(24, prompt_length, 6)
    original_x, expected = x.clone(), block(x, None, prompts)
    block.is_optimized = True
    assert_close(block(x, None, prompts), expected, atol=1e-5)
    assert torch.equal(x, original_x)


@pytest.mark.parametrize("latent_size", [8, 6, 5])  # the last two are not multiples of the tile size
def test_optimized_vae_matches_reference_with_fewer_flops(networks, latent_size):
    reference = networks.vae
    optimized = create_optimized_copy(networks.vae)
    latents = torch.randn(2, 4, latent_size, latent_size) * 0.2
    images = decode_latents(reference, latents)
    assert_close(decode_latents(optimized, latents), images)
    assert_close(encode_images(optimized, images.movedim(-1, 1)), encode_images(reference, images.movedim(-1, 1)))
    assert count_tflop(lambda: decode_latents(optimized, latents)) < count_tflop(
        lambda: decode_latents(reference, latents)
    )


def test_optimized_pretrained_vae_matches_reference(toy_image):
    try:
        reference = diffusers.AutoencoderKL.from_pretrained(REAL_VAE, local_files_only=True)
    except OSError:
        pytest.skip(f"{REAL_VAE} is not in the Hub's cache; `acc3d bench` fetches it")
    optimized = create_optimized_copy(reference)
    image = to_normalized_tensor(
        composite_on_white(np.asarray(crop_and_center_image(open_cutout(toy_image), 64, 44)))[None]
    )
    latents = encode_images(reference, image)
    assert_close(encode_images(optimized, image), latents)
    assert_close(decode_latents(optimized, latents), decode_latents(reference, latents))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"resnet_time_scale_shift": "scale_shift"},
        {"mid_block_scale_factor": 2},
        {"resnet_skip_time_act": True, "down_block_types": ["ResnetDownsampleBlock2D"] * 2},
    ],
)
def test_blocks_with_other_options_keep_reference_output(options):
    config = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2} | options
    reference = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, cross_attention_dim=4, **config
    )
    optimized, inputs = copy.deepcopy(reference), (torch.randn(1, 4, 8, 8), 500, torch.randn(1, 2, 4))
    optimized_blocks.optimize_blocks(optimized, min_width=0)
    assert isinstance(optimized.mid_block.resnets[0], optimized_blocks.FastResnet) == (
        options.keys().isdisjoint({"resnet_time_scale_shift", "mid_block_scale_factor"})
    )
    assert_close(optimized(*inputs).sample, reference(*inputs).sample)


def test_weight_update_takes_effect_in_next_forward_pass(networks):
    reference = copy.deepcopy(networks.unet)
    optimized = create_optimized_copy(networks.unet)
    inputs = create_unet_inputs()
    optimized(*inputs)
    for unet in (reference, optimized):
        unet.up_blocks[0].upsamplers[0].conv.weight.neg_()
        unet.down_blocks[0].resnets[0].conv1.weight.neg_()
    assert_close(optimized(*inputs).sample, reference(*inputs).sample)


def test_training_uses_reference_forward_pass(networks):
    students, inputs = [], create_unet_inputs()
    for unet in (networks.unet, create_optimized_copy(networks.unet)):
        torch.manual_seed(1)
        student = make_student(unet, LoraConfig(rank=2))
        student.down_blocks[0].resnets[0].conv1.lora_B["default"].weight.normal_()
        student.up_blocks[0].upsamplers[0].conv.lora_B["default"].weight.normal_()
        student.enable_gradient_checkpointing()
        with torch.enable_grad():
            student(*inputs).sample.square().sum().backward()
        students.append(student)
    for reference, optimized in zip(*(student.parameters() for student in students), strict=True):
        assert not reference.requires_grad or torch.equal(reference.grad, optimized.grad)
    assert_close(students[1](*inputs).sample, students[0](*inputs).sample)  # no-grad applies the LoRA too


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_uses_gpu_code_path(networks, autocast):
    latents = torch.randn(1, 4, 4, 4) * 0.2
    optimized = create_optimized_copy(networks.vae) if autocast else create_optimized_copy(networks.vae).half()
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        assert_close(decode_latents(optimized, latents), decode_latents(networks.vae, latents), atol=5e-3)


def test_blocks_compile_without_graph_breaks(networks):
    unet, inputs, graphs = create_optimized_copy(networks.unet), create_unet_inputs(), []
    optimized_blocks.compile_blocks(
        unet, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    assert_close(unet(*inputs).sample, networks.unet(*inputs).sample)
    assert 3 <= len(graphs) < 9  # the ten blocks reuse graphs


def test_export_preserves_weights_and_optimized_blocks(networks, toy_image, tmp_path):
    pipeline = Acc3DPipeline.from_backbone(
        Era3DBackbone(**copy.deepcopy(networks)._asdict()), Sampler(steps=1, guidance=1.0), 12
    )
    assert pipeline.unet.state_dict().keys() == networks.unet.state_dict().keys()
    pipeline.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, trust_remote_code=True)
    for network in (loaded.unet, loaded.vae):
        assert {"FastResnet", "FastUpsample"} <= {type(module).__name__ for module in network.modules()}
    expected = pipeline(toy_image, generator=torch.Generator(), output_type="pt").images
    actual = loaded(toy_image, generator=torch.Generator(), output_type="pt").images
    assert_close(actual, expected)


def test_fast_decode_uses_tiny_decoder(tiny_era3d, toy_image, tmp_path, monkeypatch):
    tiny_decoder = diffusers.AutoencoderTiny(encoder_block_out_channels=[8] * 4, decoder_block_out_channels=[8] * 4)
    tiny_decoder.save_pretrained(tmp_path / "tiny")
    monkeypatch.setattr(component_loader, "TINY_DECODER", tmp_path / "tiny")
    monkeypatch.setattr(component_loader, "is_stable_diffusion_vae", lambda _: True)
    pipeline = Acc3DPipeline.from_pretrained(tiny_era3d, device="cpu", fast_decode=True)
    latents = torch.randn(2, 4, 16, 16)
    assert_close(
        pipeline.postprocess_latents(latents, "pt"), (tiny_decoder.decode(latents).sample / 2 + 0.5).clamp(0, 1)
    )
    assert isinstance(pipeline.postprocess_latents(latents)[0], Image.Image)
    assert "tiny_decoder" not in pipeline.components


def test_fast_decode_rejects_other_codec():
    with pytest.raises(Acc3DError, match="Stable Diffusion's VAE"):
        Acc3DPipeline.from_pretrained("mini", fast_decode=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("compiled", [False, True])
def test_optimized_blocks_match_reference_on_gpu(networks, compiled):
    unet, vae = (create_optimized_copy(network).to("cuda").half() for network in (networks.unet, networks.vae))
    if compiled:
        optimized_blocks.compile_blocks(unet), optimized_blocks.compile_blocks(vae.decoder)
    inputs, latents = create_unet_inputs(), torch.randn(2, 4, 8, 8) * 0.2
    gpu_inputs = [value.cuda().half() if value.is_floating_point() else value.cuda() for value in inputs]
    assert_close(unet(*gpu_inputs).sample.float().cpu(), networks.unet(*inputs).sample, atol=2e-2)
    assert_close(decode_latents(vae, latents), decode_latents(networks.vae, latents), atol=1e-2)

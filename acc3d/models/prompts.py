"""Text embeddings that are computed once, while loading, and Era3D's 12 prompts."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from acc3d.cameras import DOMAINS, VIEWS
from acc3d.errors import Acc3DError
from acc3d.models.checkpoint_loading import load_model, read_json, suppress_library_logging, wrap_load_errors
from acc3d.models.tensor_cache import load_or_compute

PROMPTS = [f"a rendering image of 3D models, {view} view, {domain} map." for domain in DOMAINS for view in VIEWS]
PROMPT_TOKEN_COUNT = 77

# Era3D was trained on embeddings that are not in its checkpoint. These are their first four channels at three token
# positions, for each prompt; a text encoder of the published size must reproduce them.
PUBLISHED_SIZE = (49408, 1024)  # vocab_size, hidden_size
PROBE_POSITIONS = [9, 14, 76]
PROBE_TOLERANCE = 0.1
PROBES = (
    ((-0.848, -0.925, -2.361, 0.882), (-1.525, -1.664, 0.338, -1.127), (0.117, -1.959, -0.139, -0.475)),
    ((-0.848, -0.925, -2.361, 0.882), (-1.284, -0.964, 1.212, -0.473), (0.112, -1.913, -0.322, -0.434)),
    ((-0.223, -0.424, -1.923, -1.013), (-1.448, -1.650, -0.235, -0.987), (0.072, -2.039, -0.360, -0.447)),
    ((-1.023, -1.039, -0.440, 0.845), (-1.524, -1.466, 0.239, -1.077), (0.163, -2.035, -0.151, -0.631)),
    ((-1.758, 0.019, -1.371, -1.464), (-1.007, -1.343, -0.228, -1.119), (0.132, -1.995, -0.335, -0.505)),
    ((-0.848, -0.925, -2.361, 0.882), (-1.175, -0.948, 1.218, -0.387), (0.136, -1.892, -0.355, -0.417)),
    ((-0.848, -0.925, -2.361, 0.882), (-1.441, -0.657, 0.531, -1.280), (0.170, -2.066, -0.438, -0.070)),
    ((-0.848, -0.925, -2.361, 0.882), (1.666, -0.496, -0.042, -1.793), (0.118, -1.951, -0.530, -0.031)),
    ((-0.223, -0.424, -1.923, -1.013), (-1.347, -0.893, -0.233, -1.278), (0.212, -2.152, -0.608, -0.023)),
    ((-1.023, -1.039, -0.440, 0.845), (-1.351, -0.585, 0.490, -1.351), (0.244, -2.184, -0.418, -0.256)),
    ((-1.758, 0.019, -1.371, -1.464), (-1.097, -0.645, -0.094, -1.280), (0.266, -2.086, -0.581, -0.090)),
    ((-0.848, -0.925, -2.361, 0.882), (1.706, -0.760, -0.134, -1.671), (0.149, -1.921, -0.569, -0.003)),
)


def tokenize_prompts(model_directory: Path, prompts: Sequence[str] = PROMPTS) -> Tensor:
    """Return the token ids (prompt, 77) of `prompts`, using the tokenizer in `model_directory`."""
    import transformers

    with wrap_load_errors(model_directory / "tokenizer"), suppress_library_logging():
        tokenizer = transformers.CLIPTokenizer.from_pretrained(model_directory / "tokenizer", local_files_only=True)
        tokens = tokenizer(list(prompts), padding="max_length", max_length=PROMPT_TOKEN_COUNT, return_tensors="pt")
    return tokens.input_ids


def encode_text(model_directory: Path, prompts: Sequence[str], device: torch.device) -> tuple[Tensor, int]:
    """Return the embeddings (prompt, 77, width), with unmasked padding, and the text encoder's vocabulary size."""

    def compute_embeddings() -> Tensor:
        import transformers

        token_ids = tokenize_prompts(model_directory, prompts)
        encoder = load_model(transformers.CLIPTextModel, encoder_directory, torch.float32, ignore_spare_tensors=True)
        return encoder.to(device)(token_ids.to(device)).last_hidden_state.cpu()

    encoder_directory = model_directory / "text_encoder"
    sources = [encoder_directory, model_directory / "tokenizer"]
    embeddings = load_or_compute(sources, (list(prompts), str(device)), compute_embeddings)
    return embeddings, read_json(encoder_directory / "config.json").get("vocab_size", PUBLISHED_SIZE[0])


def embed_prompts(model_directory: Path, device: torch.device) -> Tensor:
    """Return the embeddings (12, 77, width) of Era3D's prompts."""
    embeddings, vocabulary_size = encode_text(model_directory, PROMPTS, device)
    if (vocabulary_size, embeddings.shape[-1]) == PUBLISHED_SIZE:
        max_error = (embeddings[:, PROBE_POSITIONS, :4] - torch.tensor(PROBES)).abs().max()
        if not max_error <= PROBE_TOLERANCE:
            raise Acc3DError(
                f"the prompt embeddings of {model_directory} differ by {max_error:.2f} from those that Era3D was "
                "trained on: its tokenizer or text encoder is corrupt, or belongs to another model"
            )
    return embeddings

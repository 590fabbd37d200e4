"""Pretrained models, and real inputs for them."""

import re
from pydoc_data.topics import topics

import numpy as np
import skimage.data
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

RESNET, GPT = "microsoft/resnet-50", "distilbert/distilgpt2"
DETR, SMOLLM = "facebook/detr-resnet-50", "HuggingFaceTB/SmolLM2-135M-Instruct"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _pixels(photos: np.ndarray) -> torch.Tensor:
    scaled = (photos / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.tensor(scaled, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


def resnet() -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and eight crops of the photographs that ship with scikit-image."""
    photos = (
        skimage.data.astronaut(),
        skimage.data.coffee(),
        skimage.data.chelsea(),
        skimage.data.rocket(),
    )
    crops = np.stack(
        [
            photo[start : start + 224, 2 * start : 2 * start + 224]
            for photo in photos
            for start in (0, 70)
        ]
    )
    return transformers.AutoModelForImageClassification.from_pretrained(RESNET), _pixels(crops)


def _without_timm(name: str) -> str:
    for pattern, replacement in (
        (r"model\.conv1", "model.embedder.embedder.convolution"),
        (r"model\.bn1", "model.embedder.embedder.normalization"),
        (r"\.layer(\d)", lambda found: f".encoder.stages.{int(found[1]) - 1}.layers"),
        (r"\.conv(\d)", lambda found: f".layer.{int(found[1]) - 1}.convolution"),
        (r"\.bn(\d)", lambda found: f".layer.{int(found[1]) - 1}.normalization"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
    ):
        name = re.sub(pattern, replacement, name)
    return name


def detr() -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and a photograph of 800 x 1200: the size to which its processor scales it."""
    photo = skimage.data.coffee().repeat(2, 0).repeat(2, 1)
    config = transformers.DetrConfig.from_pretrained(DETR)
    # The checkpoint names a ResNet of the package timm. That of transformers is the same network.
    config.backbone_config = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
    stored = load_file(hf_hub_download(DETR, "model.safetensors"))
    weights = {_without_timm(name): each for name, each in stored.items()}
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model, _pixels(photo[None])


def _language_model(name: str, dtype: torch.dtype) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and 4 x 128 tokens of Python's language reference."""
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"]).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model, torch.tensor(tokens[:512]).view(4, 128)


def gpt() -> tuple[torch.nn.Module, torch.Tensor]:
    return _language_model(GPT, torch.float32)


def smollm() -> tuple[torch.nn.Module, torch.Tensor]:
    return _language_model(SMOLLM, torch.bfloat16)

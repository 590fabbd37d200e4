"""Two pretrained models, and real inputs for them."""

from pydoc_data.topics import topics

import numpy as np
import skimage.data
import torch
import transformers

RESNET, GPT = "microsoft/resnet-50", "distilbert/distilgpt2"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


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
    pixels = (crops / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    return model, torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


def gpt() -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and 4 x 128 tokens of Python's language reference."""
    tokens = transformers.AutoTokenizer.from_pretrained(GPT)(topics["execmodel"]).input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(GPT), torch.tensor(tokens[:512]).view(
        4, 128
    )

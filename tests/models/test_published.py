"""Real models from the Hugging Face Hub, against what their own libraries make of the same inputs."""

import pytest
import torch
from PIL import Image
from support import hub_models

from unskew.models.build import build_model
from unskew.models.spec import TEXT_MODEL, ModelSpec

pytestmark = pytest.mark.slow


def published(name, shape, **keys):
    return build_model(ModelSpec(name=name, **keys), shape, 3, 0, allow=[name])


@pytest.fixture
def files(tmp_path):
    return sorted(map(str, hub_models.photos(tmp_path, 1).glob("*/*.png")))


def test_a_timm_model_gives_timms_features(files):
    import timm

    model = published("timm:resnet18.a1_in1k", (3, 64, 64), freeze="backbone")
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))

    expected = net(torch.stack([transform(Image.open(file)) for file in files]))
    torch.testing.assert_close(model.features(torch.from_numpy(model._files(files))), expected)


def test_adapters_of_a_sentence_encoder_start_from_its_own_features():
    from transformers import AutoModel, AutoTokenizer

    model, name = published(TEXT_MODEL, (1,), lora=8), TEXT_MODEL.removeprefix("hf:")
    encoder, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts = ["Hi", "Where is my card? " * 100, "I would like to know why the transfer is still pending."]

    alone = [tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in texts]
    expected = torch.cat([encoder(**row).last_hidden_state.mean(1) for row in alone])
    torch.testing.assert_close(model.features(model._tokens(texts).fetch(torch.arange(3))), expected)
    trains = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert trains == 6 * 2 * 8 * (384 + 384) + 3 * 385  # six layers' queries and values, and the head

import copy
import subprocess
import sys

import pytest
import torch
import torchvision
from pydantic import ValidationError
from torch import nn

from unskew.errors import InputError
from unskew.models.build import build_model, last_linear
from unskew.models.spec import ModelSpec

ZOO = torchvision.models.list_models(torchvision.models)


def build(name, shape=(1, 8, 8), n_classes=3, seed=0, **keys):
    return build_model(ModelSpec(name=name, **keys), shape, n_classes, seed)


def test_the_default_is_two_hidden_layers_of_200():
    model = build_model(ModelSpec(), (1, 28, 28), 10, 0)
    assert sum(p.numel() for p in model.parameters()) == 199_210  # McMahan et al.'s count for the 2NN


def test_the_seed_alone_decides_the_weights_and_the_global_generator_is_untouched():
    torch.manual_seed(1)
    before = torch.get_rng_state()
    first = build("mlp")
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(2)
    assert torch.equal(build("mlp")[1].weight, first[1].weight)
    assert not torch.equal(build("mlp", seed=1)[1].weight, first[1].weight)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 9, 31), (1, 28, 28), (4, 33, 33), (3, 224, 224)])
@pytest.mark.parametrize(
    ("norm", "layer"), [("none", None), ("group", nn.GroupNorm), ("batch", nn.BatchNorm2d)]
)
def test_cnn_trains_on_one_image_of_any_size_and_stays_small(shape, norm, layer):
    model = build("cnn", shape, norm=norm)
    assert model(torch.rand(1, *shape)).shape == (1, 3)
    assert {type(m) for m in model} & {nn.GroupNorm, nn.BatchNorm2d} == ({layer} if layer else set())
    assert sum(p.numel() for p in model.parameters()) < 1_100_000


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("cnn", (13,), "needs images"),
        ("resnet18", (13,), "needs images"),
        ("cnn", (1, 7, 20), "at least 8x8"),
        ("resnet18", (5, 32, 32), "5 channels"),
        ("resnet19", (3, 32, 32), "no classifier 'resnet19'; did you mean"),
    ],
)
def test_a_model_that_cannot_take_the_data_is_refused(name, shape, words):
    with pytest.raises(InputError, match=words):
        build(name, shape)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"name": "mpl"}, "did you mean 'mlp'"),
        ({"name": "ResNet-18"}, "did you mean 'resnet18'"),
        ({"name": "fasterrcnn_resnet50_fpn"}, "unknown model"),
        ({"name": "net.py:build"}, "net:build"),
        ({"name": "../net:build"}, "module:factory"),
        ({"name": "net:build()"}, "module:factory"),
        ({"norm": "batch"}, "applies to cnn"),
        ({"name": "cnn", "norm": "frozen"}, "for torchvision's models"),
        ({"weights": "pretrained"}, "no pretrained weights for mlp"),
    ],
)
def test_bad_keys_are_refused_with_the_remedy(keys, words):
    with pytest.raises(ValidationError, match=words):
        ModelSpec(**keys)


def test_every_torchvision_classifier_passes_the_job_check():
    assert all(ModelSpec(name=name).is_torchvision for name in ZOO)


def test_checking_a_job_does_not_import_torch():
    code = (
        "import sys, unskew.models.spec as s; s.ModelSpec(name='resnet18'); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_weights_paths_start_at_the_job(tmp_path):
    assert ModelSpec(weights="runs/q1").anchored(tmp_path).weights == str(tmp_path / "runs/q1")
    assert ModelSpec(name="resnet18", weights="pretrained").anchored(tmp_path).weights == "pretrained"


def test_a_torchvision_model_sees_grey_as_three_equal_channels_under_its_own_weight_names():
    model = build("resnet18", (1, 28, 28)).eval()
    stock = torchvision.models.resnet18(num_classes=3).eval()
    stock.load_state_dict(model.state_dict())
    grey = torch.rand(2, 1, 28, 28)
    torch.testing.assert_close(copy.deepcopy(model)(grey), stock(grey.repeat(1, 3, 1, 1)))


def test_group_norm_takes_the_place_of_batch_norm_as_torchvision_would_build_it():
    model, plain = build("resnet18", (3, 32, 32), norm="group"), build("resnet18", (3, 32, 32), norm="none")
    stock = torchvision.models.resnet18(num_classes=3, norm_layer=lambda c: nn.GroupNorm(min(32, c // 8), c))
    stock.load_state_dict(model.state_dict())
    images = torch.rand(3, 3, 32, 32)
    torch.testing.assert_close(model(images[:1]), stock(images)[:1])  # and a row ignores its batch
    assert isinstance(plain.bn1, nn.BatchNorm2d) and plain.conv1.weight.equal(model.conv1.weight)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_5"])
def test_group_norm_suits_odd_widths(name):
    model = build(name, norm="group")
    assert not list(model.buffers())
    assert model(torch.rand(1, 1, 8, 8)).isfinite().all()


def test_group_norm_needs_a_batch_norm_to_replace():
    with pytest.raises(InputError, match=r"no BatchNorm.*remove model\.norm"):
        build("squeezenet1_1", norm="group")


FAMILIES = (
    "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t "
    "mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf resnext50_32x4d shufflenet_v2_x0_5 "
    "squeezenet1_0 swin_t swin_v2_t vgg11_bn vit_b_32"
)


@pytest.mark.parametrize(
    "name", ["squeezenet1_1", *(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES.split())]
)
def test_each_family_gives_plain_logits_for_tiny_grey_images_while_training(name):
    assert build(name)(torch.rand(2, 1, 8, 8)).shape == (2, 3)


def test_a_frozen_backbone_keeps_its_weights_and_statistics_even_in_a_copy():
    original = build("cnn", norm="batch", freeze="backbone")
    model = copy.deepcopy(original).eval().train()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    nn.functional.cross_entropy(model(torch.rand(4, 1, 8, 8)), torch.tensor([0, 1, 2, 0])).backward()
    optimiser.step()
    changed = [k for k, v in model.state_dict().items() if not torch.equal(v, original.state_dict()[k])]
    assert changed == ["11.weight", "11.bias"]
    assert last_linear(model) is model[11]


def test_batchnorm_that_is_not_frozen_learns_its_statistics():
    model = build("cnn", norm="batch")
    model(torch.rand(4, 1, 8, 8))
    assert model[1].num_batches_tracked == 1


def test_freezing_needs_a_linear_layer():
    with pytest.raises(InputError, match="has none"):
        build("squeezenet1_1", freeze="backbone")

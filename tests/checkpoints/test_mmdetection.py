import pytest
import torch
import torchvision

from ct_deploy import DeployError
from ct_deploy.checkpoints.classes import COCO_IDS, category_ids, read_class_names
from ct_deploy.networks.resnet import ResNet
from ct_deploy.runtime.framing import Framing

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def pipeline(config):
    dataset = config["test_dataloader"]["dataset"]
    dataset["pipeline"] = list(dataset["pipeline"])
    return dataset["pipeline"]


def test_what_the_config_and_the_meta_say(load):
    _, spec = load()
    assert spec.class_names == ("disc", "square", "triangle")
    assert (spec.framing, spec.top_k, spec.training_size) == (Framing(always_pad=True), 100, (96, 96))


def test_weights_are_bound_by_name_whatever_their_order_and_prefix(load, container):
    expected = load()[0](IMAGES)
    container["state_dict"] = {f"module.{key}": value for key, value in reversed(container["state_dict"].items())}
    torch.testing.assert_close(load()[0](IMAGES), expected, rtol=0, atol=0)


def test_half_precision_weights(load, container):
    expected = load()[0](IMAGES)
    container["state_dict"] = {key: value.half() for key, value in container["state_dict"].items()}
    torch.testing.assert_close(load()[0](IMAGES), expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("neck.deconv_layers.3.bn.weight", None, "lacks the weights neck.deconv_layers.3.bn.weight"),
        ("backbone.conv1.weight", None, "lacks the weight backbone.conv1.weight"),
        ("bbox_head.keypoint_head.0.weight", torch.ones(1), "no place for the weights bbox_head.keypoint_head"),
        ("bbox_head.wh_head.2.bias", torch.ones(6), r"bbox_head.wh_head.2.bias has the shape \(6,\)"),
        ("bbox_head.wh_head.2.bias", torch.tensor([1, torch.nan]), "wh_head.2.bias holds NaN"),
    ],
)
def test_a_wrong_weight_is_named(load, container, key, value, message):
    container["state_dict"][key] = value
    if value is None:
        del container["state_dict"][key]
    with pytest.raises(DeployError, match=message):
        load()


def test_another_kind_of_model_is_named(load, container):
    container["state_dict"] = {"roi_head.fc.weight": torch.ones(1)}
    with pytest.raises(DeployError, match=r"roi_head.fc.*two-stage"):
        load()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["model"]["backbone"].update(dilations=(1, 1, 1, 2)), "model.backbone.dilations"),
        (lambda config: config["model"]["backbone"].update(type="ResNeXt"), "ResNeXt"),
        (lambda config: config["model"]["backbone"].update(depth=34), "ResNet-18, and its config is not"),
        (lambda config: config["model"]["backbone"].update(norm_cfg={"type": "BN", "eps": 1e-3}), "eps"),
        (lambda config: config["model"]["data_preprocessor"].update(mean=range(3)), "mean=<code"),
        (lambda config: config["model"]["data_preprocessor"].update(pad_size_divisor=64), "pad_size_divisor"),
        (lambda config: pipeline(config).insert(1, {"type": "Albu"}), "Albu"),
        (lambda config: pipeline(config).append({"type": "Resize", "scale": (64, 64)}), "Resize"),
        (lambda config: pipeline(config)[1].update(test_pad_add_pix=0), "test_pad_add_pix"),
        (lambda config: config["model"].pop("data_preprocessor"), "lacks data_preprocessor"),
        (lambda config: config.pop("test_dataloader"), "no test pipeline"),
    ],
)
def test_a_setting_that_would_change_the_boxes_is_never_ignored(load, config, change, message):
    change(config)
    with pytest.raises(DeployError, match=message):
        load()


def test_resize_pad_colour_and_divisor_are_read(load, config):
    pipeline(config)[1].update(mean=[10, 20, 30.2], test_pad_mode=["size_divisor", 64])
    pipeline(config).insert(1, {"type": "mmdet.Resize", "scale": (600, 400), "keep_ratio": True})
    config["test_dataloader"]["dataset"] = {"type": "ConcatDataset", "datasets": [config["test_dataloader"]["dataset"]]}
    assert load()[1].framing == Framing(64, "fit", (600, 400), pad_colour=(30, 20, 10))


@pytest.mark.parametrize("names", [None, tuple(COCO_IDS), "disc", ("a", "a", "b")])
def test_names_that_do_not_fit_give_way_to_numbers(load, container, names):
    container["meta"]["dataset_meta"]["classes"] = names
    assert load()[1].class_names == ("class_0", "class_1", "class_2")


@pytest.mark.parametrize("data", [b"a\nb c\n\xc3\xa9", b"\xef\xbb\xbfa\r\n\r\n b c \r\n\xc3\xa9\r\n\r\n"])
def test_a_class_list_as_people_save_it(load, tmp_path, data):
    (tmp_path / "names.txt").write_bytes(data)
    assert load(classes=tmp_path / "names.txt")[1].class_names == ("a", "b c", "é")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"a,b,c", "names 1 classes"), (b"a\nb\na", "more than once"), ("a\nb\nc".encode("utf-16"), "UTF-8")],
)
def test_a_bad_class_list(tmp_path, data, message):
    (tmp_path / "names.txt").write_bytes(data)
    with pytest.raises(DeployError, match=message):
        read_class_names(tmp_path / "names.txt", 3)


def test_cocos_ids_have_their_gaps():
    assert set(range(1, 91)) - set(category_ids(tuple(COCO_IDS))) == {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}


@pytest.mark.parametrize("depth", [18, 34, 50])
def test_the_backbone_is_torchvisions(depth):
    theirs, ours = torchvision.models.get_model(f"resnet{depth}").eval(), ResNet(depth).eval()
    ours.load_state_dict({key: value for key, value in theirs.state_dict().items() if not key.startswith("fc.")})
    torch.testing.assert_close(ours(IMAGES), torch.nn.Sequential(*list(theirs.children())[:-2])(IMAGES))


def test_other_ways_to_write_the_same_config(load, config):
    network, spec = load()
    config["data_preprocessor"] = config["model"].pop("data_preprocessor")
    config["test_pipeline"] = config.pop("test_dataloader")["dataset"]["pipeline"]
    config["model"]["type"] = "mmdet.models.detectors.CenterNet"
    config["model"]["backbone"]["norm_cfg"] = {"type": "torch.nn.modules.batchnorm.BatchNorm2d"}
    canvases = (255 * IMAGES).byte().permute(0, 2, 3, 1)
    other, other_spec = load()
    assert other_spec.framing == spec.framing
    assert other.normalise(canvases).equal(network.normalise(canvases))

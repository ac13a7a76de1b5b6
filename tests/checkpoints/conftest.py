import copy

import pytest
import torch

from ct_deploy.checkpoints.config_text import parse_config
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.loader import load_checkpoint


@pytest.fixture(scope="session")
def original(made):
    return torch.load(made / "toy.pth")


@pytest.fixture
def container(original):
    return copy.deepcopy(original)


@pytest.fixture
def config(container):
    """The toy's config, to change before `load`."""
    return parse_config(container["meta"]["cfg"])


@pytest.fixture
def load(container, config, tmp_path):
    def save_and_load(**options):
        if "cfg" in container.get("meta", {}):
            container["meta"]["cfg"] = "\n".join(f"{name} = {value!r}" for name, value in config.items())
        torch.save(container, tmp_path / "edited.pth")
        return load_checkpoint(tmp_path / "edited.pth", Hints(**options))

    return save_and_load

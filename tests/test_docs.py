"""The manual's commands and snippets run as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from examples.toy_checkpoint import write_scenes
from tests.support.helpers import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted((ROOT / "docs").glob("*.md"))]
# As written, these two would take an hour, and a download.
BRIEFLY = {
    "train": ("--from", "ckpt.pth", "--epochs", 1, "--threads", 1),
    "compress": ("--minutes", 0.05, "--speedup", 1.05, "--min-agreement", 1, "--threads", 1),
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_readme(made, command):
    shutil.copy(made / "toy.pth", "ckpt.pth")
    shutil.copy(made / "val/001.png", "street.jpg")
    shutil.copy(made / "val.json", "val.json")
    Path("train.json").write_text(json.dumps(write_scenes(Path("photos"), 48, seed=1)))
    shutil.copytree(made / "val", "val")
    lines = [shlex.split(line, comments=True) for block in blocks(PAGES[0], "sh") for line in block.splitlines()]
    commands = [line[1:] for line in lines if line[:1] == ["ct-deploy"]]
    assert len(commands) >= 4
    for arguments in commands:
        command(*arguments, *BRIEFLY.get(arguments[0], ()))
    targets = {line[1] for line in lines if line[:1] == ["make"]}
    assert targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    snippets = [snippet for page in PAGES for snippet in blocks(page, "python")]
    assert re.search("disc|square|triangle", python(snippets[0], cwd=Path.cwd()))
    for snippet in snippets[1:]:
        seeded = "import torch; torch.manual_seed(0)\n" * ("import torch" in snippet)
        python(seeded + snippet, cwd=Path.cwd())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

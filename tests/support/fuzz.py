"""Damage valid files at random, and feed them to our parsers: `python -m tests.support.fuzz ARTIFACTS [ROUNDS] [SEED]`.

It caps its own memory and each case's time, and prints every case that ends in anything but a DeployError.
"""

import io
import json
import random
import re
import resource
import signal
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import torch

from ct_deploy.checkpoints import native
from ct_deploy.checkpoints.classes import read_class_names
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.checkpoints.unpickling import read_container
from ct_deploy.measure.probes import probe_image
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.spec import Spec
from tests.support.relatives import write_checkpoint

SECONDS = 20
HEADROOM_BYTES = 1 << 30
TOKENS = ["0", "-1", "1e999", "9" * 30, "3.5", '""', '"x"', "[]", "[[]]", "{}", "[0,0]", "[1,2,3,4]", "[" * 3000]
WORDS = {"json": ["null", "true", "NaN"], "python": ["None", "True", "dict()", "x.y[0]", "f()", "b'a'", "1j", "..."]}
ODD_VALUES = [None, 7, "x", [], {}, {1: 2}, {"a.b": torch.zeros(1)}, torch.zeros(()), torch.zeros(0, 3, 1, 1)]
ODD_VALUES += [torch.zeros(1, 1, 1, 1).expand(1 << 20, 1 << 20, 3, 3), torch.zeros(16, 3, 7, 7, dtype=torch.cfloat)]


def flip_bytes(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 8])):
        start = dice.randrange(len(data) + 1)
        data[start : start + dice.choice([0, 1, 1, 1, 30])] = dice.randbytes(dice.choice([0, 1, 1, 1, 4]))
    return bytes(data[: dice.randrange(len(data) + 1)] if dice.random() < 0.05 else data)


def swap_token(text, dice, language):
    """Keeps the syntax whole, mostly, so that the damage gets past the first check."""
    token = dice.choice(list(re.finditer(r"""\[[^][]*\]|\([^()]*\)|"[^"]*"|'[^']*'|[\w.]+""", text)))
    return text[: token.start()] + dice.choice(TOKENS + WORDS[language]) + text[token.end() :]


def swap_value(tree, dice):
    key, tree = dice.choice(list(tree)), dict(tree)
    if isinstance(tree[key], dict) and dice.random() < 0.8:
        tree[key] = swap_value(tree[key], dice)
    elif isinstance(tree[key], str) and tree[key].startswith("{"):
        tree[key] = swap_token(tree[key], dice, "json")
    else:
        tree[key] = dice.choice(ODD_VALUES)
    return tree


def saved(container, **options):
    torch.save(container, data := io.BytesIO(), **options)
    return data.getvalue()


def with_damaged_pickle(archive, dice):
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(data := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, flip_bytes(old.read(name), dice) if name.endswith(".pkl") else old.read(name))
    return data.getvalue()


def use_spec(path):
    spec = read_spec(path)
    assert Spec.from_json(spec.to_json(), path).framing == spec.framing
    spec.framing.frame(probe_image((50, 30)))


def targets(made, scratch):
    """By name: its share of the cases, how to make a damaged file, and how to read it."""
    theirs, spec = read_container(made / "toy.pth"), read_spec(made / "toy-fixed.onnx").to_json()
    native.write(*load_checkpoint(made / "toy.pth"), scratch / "ours.pth")
    ours, config = read_container(scratch / "ours.pth"), theirs["meta"]["cfg"]
    small = {"state_dict": {"a.weight": torch.zeros(2, 2)}, "meta": {"epoch": 1}}
    archive, legacy = saved(small), saved(small, _use_new_zipfile_serialization=False)

    fcos = torch.load(write_checkpoint("fcos", scratch / "fcos.pth"))
    corners = torch.load(write_checkpoint("centripetalnet", scratch / "corners.pth"))
    native.write(*load_checkpoint(scratch / "fcos.pth"), scratch / "our-fcos.pth")
    our_fcos = read_container(scratch / "our-fcos.pth")

    def relative(dice):
        container = dice.choice([fcos, corners])
        config = {"meta": {"cfg": swap_token(container["meta"]["cfg"], dice, "python")}}
        return saved(dice.choice([container | config, swap_value(container, dice), swap_value(our_fcos, dice)]))

    def with_config(path):
        return load_checkpoint(made / "toy.pth", Hints(config=path))

    return {
        "spec, bytes": (20, lambda dice: flip_bytes(spec.encode(), dice), use_spec),
        "spec, values": (20, lambda dice: swap_token(spec, dice, "json").encode(), use_spec),
        "class list": (
            10,
            lambda dice: flip_bytes("a\r\nb\né\n".encode(), dice),
            lambda path: read_class_names(path, 3),
        ),
        "config, bytes": (1, lambda dice: flip_bytes(config.encode(), dice), with_config),
        "config, values": (3, lambda dice: swap_token(config, dice, "python").encode(), with_config),
        "archive": (5, lambda dice: flip_bytes(archive, dice), load_checkpoint),
        "pickle": (5, lambda dice: with_damaged_pickle(archive, dice), load_checkpoint),
        "legacy pickle": (10, lambda dice: flip_bytes(legacy, dice), load_checkpoint),
        "their container": (1, lambda dice: saved(swap_value(theirs, dice)), load_checkpoint),
        "other families": (3, relative, load_checkpoint),
        "our container": (2, lambda dice: saved(swap_value(ours, dice)), load_checkpoint),
    }


class TooSlow(BaseException):
    pass


def too_slow(*_):
    raise TooSlow


def fuzz(made, scratch, rounds=40, seed=0):
    torch.set_num_threads(1)
    cases, outcomes = targets(made, scratch), Counter()
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.signal(signal.SIGALRM, too_slow)
    for name, (share, damage, read) in cases.items():
        for number in range(share * rounds):
            (scratch / "case").write_bytes(damage(random.Random(f"{seed} {name} {number}")))
            signal.alarm(SECONDS)
            try:
                read(scratch / "case")
                outcomes["read"] += 1
            except DeployError as error:
                outcomes["refused"] += 1
                if isinstance(error.__cause__, MemoryError):  # without the cap, it would have taken the memory
                    print(f"{name} {number}: out of memory")
            except (Exception, TooSlow) as error:
                print(f"{name} {number}: {error!r:.200}")
            signal.alarm(0)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fuzz(Path(sys.argv[1]), Path(folder), *map(int, sys.argv[2:]))

"""The stand-ins have only names that the real bindings have, and the product uses no others, or they would raise."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT, python

LIST_NAMES = """
    import enum, importlib, inspect, json, sys
    def walk(owner, path):
        for name, member in vars(owner).items():
            if name.startswith("_") or inspect.ismodule(member) or name in ("machine", "OK", "call"):
                continue
            code = inspect.unwrap(member).__code__ if inspect.isfunction(member) else None
            yield [*path, name], code.co_argcount if code else None
            if isinstance(member, enum.EnumMeta):
                yield from (([*path, name, item.name], None) for item in member)
            elif inspect.isclass(member):
                yield from walk(member, [*path, name])
    print(json.dumps(list(walk(importlib.import_module(sys.argv[1]), []))))
"""
READ_DOCS = """
    import functools, importlib, json, sys
    module = importlib.import_module(sys.argv[1])
    print(json.dumps([functools.reduce(getattr, path, module).__doc__ for path, _ in json.loads(sys.argv[2])]))
"""


def assert_real(standin, real, **options):
    """Every name exists, and every function's docstring shows a signature that takes that many arguments."""
    names = python(LIST_NAMES, standin, cwd=ROOT / "tests/standin")
    assert len(json.loads(names)) >= 10
    docs = json.loads(python(READ_DOCS, real, names, **options).splitlines()[0])
    for (path, count), doc in zip(json.loads(names), docs, strict=True):
        if count is not None:
            signatures = re.findall(rf"{path[-1]}\((.*?)\)(?: ->|\n)", re.sub(r"<[^<>]*>|\[[^][]*\]", "", doc))
            counts = [(len(found := re.findall(r"[^,]+", text)) - text.count("="), len(found)) for text in signatures]
            assert any(least <= count <= most for least, most in counts), (path, count, signatures)


@pytest.mark.parametrize("module", ["cuda.bindings.runtime", "cuda.bindings.driver"])
def test_cuda(module):
    pytest.importorskip(module)
    assert_real(module, module)


def test_tensorrt_rtx(rtx):
    assert_real("tensorrt", "tensorrt_rtx")


@pytest.mark.install
@pytest.mark.parametrize("bindings", ["tensorrt-cu12-bindings==10.3.0", "tensorrt-cu13-bindings==11.*"])
def test_tensorrt(tmp_path, bindings):
    """The bindings import without their gigabytes of libraries if empty ones take their place."""
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path, bindings], check=True)
    binary = next(tmp_path.glob("tensorrt_bindings/tensorrt*.so")).read_bytes().decode("latin-1")
    symbols = set(re.findall(r"\0(create\w+_INTERNAL|get\w*PluginRegistry|getNvOnnx\w+|initLibNv\w+)(?=\0)", binary))
    (tmp_path / "empty.c").write_text("".join(f"void {symbol}() {{}}\n" for symbol in symbols))
    for library in set(re.findall(r"libnv\w+\.so\.\d+", binary)):
        subprocess.run(["cc", "-shared", "-o", library, "empty.c"], check=True, cwd=tmp_path)
    assert_real("tensorrt", "tensorrt_bindings", cwd=tmp_path, env={"LD_LIBRARY_PATH": str(tmp_path)})

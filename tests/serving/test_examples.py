"""The examples, on loopback."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ct_deploy import detect
from tests.support.helpers import ROOT


@pytest.fixture
def request_from_service(made):
    with socket.create_server(("127.0.0.1", 0)) as listener:  # requests wait in its queue until the server is up
        arguments = [sys.executable, "-m", "uvicorn", "examples.service:app", "--fd", str(listener.fileno())]
        environment = {**os.environ, "CT_DEPLOY_MODEL": str(made / "toy-int8.onnx")}
        server = subprocess.Popen(arguments, cwd=ROOT, env=environment, pass_fds=[listener.fileno()])
        address = listener.getsockname()

    def request(path, body=None):
        connection = http.client.HTTPConnection(*address, timeout=60)
        connection.request("GET" if body is None else "POST", path, body)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    yield request
    server.terminate()
    server.wait(30)


def test_the_fastapi_service(made, request_from_service):
    assert request_from_service("/health") == (200, {"classes": ["disc", "square", "triangle"]})
    paths = sorted((made / "val").iterdir())
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda path: request_from_service("/detect?threshold=0.2", path.read_bytes()), paths))
    expected = [detect(path, made / "toy-int8.onnx", threshold=0.2).to_records() for path in paths]
    assert any(expected)
    assert answers == [(200, {"detections": records}) for records in expected]
    status, answer = request_from_service("/detect", str(paths[0]).encode())
    assert (status, "not an image" in answer["detail"]) == (422, True)
    assert request_from_service("/detect", bytes(32_000_001))[0] == 413


def test_the_ray_job(made, tmp_path):
    from pyarrow import parquet

    images = shutil.copytree(made / "val", tmp_path / "images")
    (images / "bad.JPG").write_text("not a picture")
    (images / "notes.txt").write_text("not for us")
    arguments = ["-m", "examples.ray_batch", made / "toy-int8.onnx", images, tmp_path / "out"]
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    rows = {row["path"]: row for row in parquet.read_table(tmp_path / "out").to_pylist()}
    assert "not an image" in rows.pop(str(images / "bad.JPG"))["error"]
    assert len(rows) == 40
    for path, row in rows.items():
        assert json.loads(row["detections"]) == detect(path, made / "toy-int8.onnx").to_records()

"""A detection service: POST an image file's bytes, and get its boxes as JSON.

pip install fastapi uvicorn
CT_DEPLOY_MODEL=models/people.onnx uvicorn examples.service:app
curl --data-binary @street.jpg 'http://127.0.0.1:8000/detect?threshold=0.4'
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request

from ct_deploy import DeployError, Detector

MAX_MEGABYTES = 32
AT_ONCE = 2  # more would only share the same cores, and hold more decoded pictures


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
    """Each worker process loads its own detector, and takes traffic once that is warm."""
    with Detector(os.environ["CT_DEPLOY_MODEL"]) as detector:
        detector.warm_up()
        yield {"detector": detector, "turns": asyncio.Semaphore(AT_ONCE)}


app = FastAPI(title="ct-deploy", lifespan=lifespan)


@app.get("/health")
async def health(request: Request) -> dict[str, Any]:
    return {"classes": request.state.detector.spec.class_names}


@app.post("/detect")
async def detect(request: Request, threshold: Annotated[float, Query(ge=0, le=1)] = 0.3) -> dict[str, Any]:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_MEGABYTES * 1e6:
            raise HTTPException(413, f"The image is over {MAX_MEGABYTES} MB.")
    try:
        async with request.state.turns:
            # Bytes, never a string: that would be taken for a path on this machine.
            found = await asyncio.to_thread(request.state.detector.detect, data, threshold)
    except DeployError as error:
        raise HTTPException(422, str(error)) from error
    return {"detections": found.to_records()}

"""Run CenterNet and its anchor-free relatives from a Python service."""

import logging

from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.detector import Detector
from ct_deploy.runtime.drawing import draw
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.shortcut import detect
from ct_deploy.runtime.sources import Picture
from ct_deploy.runtime.triton import TritonModel

__all__ = ["DeployError", "Detections", "Detector", "Picture", "TritonModel", "detect", "draw"]
__version__ = "0.1.0"

logging.getLogger(__name__).addHandler(logging.NullHandler())

"""All that a service needs to run an artifact. Imports no sibling package, nor torch or onnx."""

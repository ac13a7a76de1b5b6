"""From a portable ONNX model to one that is tuned for an engine. Needs no torch."""

"""From a checkpoint to a portable ONNX model that is proven to give PyTorch's boxes. The one step that needs torch."""

"""ONNX-to-ONNX passes. Each changes a model in place, and knows operators, not detector families."""

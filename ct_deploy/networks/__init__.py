"""PyTorch modules: backbones, necks, and one module per family with its head and its decode."""

"""Pretrained models from transformers and timm, by their name on the Hugging Face Hub or in a folder."""

import os

# Or the hub's client would report on its use, and transformers would fetch compiled kernels and run them.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("USE_HUB_KERNELS", "NO")

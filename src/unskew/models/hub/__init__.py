"""Pretrained models from transformers and timm, by their name on the Hugging Face Hub or in a folder."""

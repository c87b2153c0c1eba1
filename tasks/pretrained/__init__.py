"""Pretrained models from the Hugging Face hub, on texts and photos with known answers."""

"""Pretrained models from the Hugging Face hub, on texts and photos with known answers."""

from . import citations as citations
from . import photos as photos
from . import texts as texts

"""Saves tiny models that take pictures, with heads that ttnn's decoder takes. Run in the main environment."""

import sys
from pathlib import Path
from unittest import mock

from tests.support.tiny_models import SIZES
from tests.support.tiny_picture_models import save_picture_model
from tests.support.tiny_vision_model import TOWER

if __name__ == "__main__":
    root, families = Path(sys.argv[1]), sys.argv[2:]
    with mock.patch.dict(SIZES, head_dim=32), mock.patch.dict(TOWER, hidden_size=144):  # Two heads of 72.
        for family in families:
            save_picture_model(root / family, family)

"""1,797 handwritten digits of 8 by 8 pixels, which ship with scikit-learn.

They are the test part of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998).
"""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset


class Digits(TensorDataset):
    """Items are (image, class). Trainyard evaluates on a dataset's `held_out`, if it has one."""

    def __init__(self, held_out: int = 297) -> None:
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        classes = torch.tensor(digits.target)
        super().__init__(images[held_out:], classes[held_out:])
        self.held_out = TensorDataset(images[:held_out], classes[:held_out]) if held_out else None

"""A model converted from ONNX. `load()` returns it with its weights."""

from pathlib import Path

import tynx
import tynx.nn.functional as F
from tynx import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv_0 = nn.Conv2d(1, 3, 3)
        self.batch_norm_1 = nn.BatchNorm2d(3)
        self.linear_4 = nn.Linear(48, 8)
        self.linear_6 = nn.Linear(8, 3)

    def forward(self, input: Tensor) -> Tensor:
        """Run the model.

        Args:
            input: float32 [batch, 1, 6, 6]

        Returns:
            output: float32 [batch, 3]
        """
        x = self.conv_0(input)
        x = F.relu(self.batch_norm_1(x)).flatten(1)
        x = tynx.tanh(self.linear_4(x))
        return self.linear_6(x)


def load() -> Model:
    """The model with the weights that lie beside this file, in eval mode."""
    model = Model()
    model.load_state_dict(tynx.load(Path(__file__).with_name("model.safetensors")))
    return model.eval()

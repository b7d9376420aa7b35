import numpy as np
import torch
from safetensors.torch import save_file

from shufflefl_mq.storage.model_files import read_arrays


def test_bfloat16_is_widened_exactly_and_other_types_are_kept(tmp_path):
    weight = torch.tensor([[1.5, -3e38, 1e-39], [0.1, -0.0, float("inf")]], dtype=torch.bfloat16)
    save_file({"weight": weight, "count": torch.tensor(7)}, path := tmp_path / "model.safetensors")
    arrays = read_arrays(path)
    np.testing.assert_array_equal(arrays["weight"], weight.float().numpy(), strict=True)
    np.testing.assert_array_equal(arrays["count"], np.int64(7), strict=True)

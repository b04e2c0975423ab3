"""In inference, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` would be one kernel each."""

import torch

from roundonce._core.shared import Shared
from roundonce.torch._pausing import replaced

fast_path_off = Shared(lambda: replaced(torch.backends.mha, "get_fastpath_enabled", lambda: False))

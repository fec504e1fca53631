"""For a resumed run whose checkpoint has no random streams for its ranks."""

from __future__ import annotations

import random

import numpy as np
import torch


def reseed(step: int, device: torch.device) -> None:
    """Leave the streams that the program seeded, or it would repeat its first shuffles and noise.

    Each stream is seeded from a draw of its own, so ranks that shared a seed still share their
    streams, and other ranks still differ.
    """
    random.seed(random.getrandbits(62) + step)
    np.random.seed([np.random.randint(2**31), step % 2**32])
    torch.default_generator.manual_seed(int(torch.randint(2**62, ())) + step)
    if device.type in ("cuda", "xpu", "mps"):
        seed = int(torch.randint(2**62, (), device=device)) + step
        torch.get_device_module(device).manual_seed(seed)

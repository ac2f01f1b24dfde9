import torch

from tests.ops.cases.case import Case
from unihead_ops import channel_attention, reference


def make(batch, height, width, heads=2, head_size=16, normalize=True):
    q, k, v = torch.randn(3, batch, height * width, heads, head_size)
    # Without normalising, a Gram matrix grows as the square root of the token count.
    temperature = (1 + 3 * torch.rand(heads)) / (1 if normalize else 3 * (height * width) ** 0.5)
    return {"q": q, "k": k, "v": v, "temperature": temperature, "normalize": normalize}


CASE = Case(channel_attention, reference.channel_attention, make, precise=("temperature",))

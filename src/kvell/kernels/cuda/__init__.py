"""The kernels in Triton. They run on the current CUDA device and stream, and never wait for it.

Offsets are int64, since a pool or a stack of experts can have more than 2³¹ elements. Sizes that change from step to
step are never compile-time constants, so serving compiles nothing after its warm-up.
"""

from kvell.kernels.cuda.attention import LARGEST_HEAD, attend
from kvell.kernels.cuda.elementwise import penalize, rotate, store
from kvell.kernels.cuda.experts import mix_experts
from kvell.kernels.cuda.recurrent import convolve, scan

__all__ = ["LARGEST_HEAD", "attend", "convolve", "mix_experts", "penalize", "rotate", "scan", "store"]

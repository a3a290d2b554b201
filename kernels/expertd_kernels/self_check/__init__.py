"""Compares a device's kernels with the reference, at the shapes and formats of one model.

A check keeps a real call's weights and settings, and gives it random inputs. Their signs are random, so
rounding errs by a known fraction of a typical result, whatever outliers the weights have.
"""

from expertd_kernels.self_check.bench import Bench, Sweep, WrongKernel
from expertd_kernels.self_check.experts import check_exchange, check_experts
from expertd_kernels.self_check.recording import Recording
from expertd_kernels.self_check.sampling import check_sampling

__all__ = ["Bench", "Recording", "Sweep", "WrongKernel", "check_exchange", "check_experts", "check_sampling"]

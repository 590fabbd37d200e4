"""Fast and accurate CPU reductions and normalisations for NumPy arrays and PyTorch tensors."""

from .normalizations import (affine_channel, batch_norm, group_norm, layer_norm, log_softmax, normalize, rms_norm, softmax)
from .reductions import (argmax, argmin, batch_norm_stats, logsumexp, max, mean, mean_var, min, minmax, nanmax, nanmean, nanmin, nanstd, nansum, nanvar, prod, std, sum, var, vector_norm)
from .runtime.settings import load
from .runtime.threads import get_num_threads, set_num_threads
from .losses import cross_entropy

"""The early-exit ResNets and DenseNets that `train` builds."""

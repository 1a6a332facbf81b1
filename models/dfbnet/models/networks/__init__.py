"""The branchy ResNets and DenseNets that `train` builds."""

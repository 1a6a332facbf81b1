"""Possible exits, with a file for each kind. `kind.py` has the interface that they share.

A *body* is a backbone that gives features, a *head* turns those into logits, and the two make a
*candidate*. `heads.py` and `distillation.py` fit and train candidates of any kind.
"""

from dfbnet.export.optimizer.candidates.copies import Copies
from dfbnet.export.optimizer.candidates.kind import Kind
from dfbnet.export.optimizer.candidates.new_branches import NewBranches
from dfbnet.export.optimizer.candidates.small_networks import SmallNetworks
from dfbnet.export.optimizer.candidates.trunk_features import TrunkFeatures

# The small networks come first, since they give the first estimate.
KINDS: tuple[type[Kind], ...] = (SmallNetworks, Copies, TrunkFeatures, NewBranches)

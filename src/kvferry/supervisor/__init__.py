"""The control plane: who is in the cluster, what state each is in, and what operators ask."""

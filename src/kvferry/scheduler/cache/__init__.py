"""The cache across the cluster: who holds which prefix, which are warm, and their copies."""

"""KV stores: blocks that outlive their instance, and that any other can read."""

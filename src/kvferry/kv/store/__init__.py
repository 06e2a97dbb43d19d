"""The KV store that instances share: Redis or Vineyard."""

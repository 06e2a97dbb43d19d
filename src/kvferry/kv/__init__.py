"""KV blocks outside an engine: copies between instances, and the shared store."""

"""The models that a gateway serves, and the choice among them for each request."""

"""Finding instances that are much slower than their peers, and keeping requests off them."""

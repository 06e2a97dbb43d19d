"""The models of `serve`: planning each, dividing the GPUs, starting them, and rollouts."""

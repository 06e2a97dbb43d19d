"""The routes, their request bodies and their replies."""

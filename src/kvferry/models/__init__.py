"""A model's files: from the hub or a folder."""

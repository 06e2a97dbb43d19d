"""From flags, the environment and a config file to settings."""

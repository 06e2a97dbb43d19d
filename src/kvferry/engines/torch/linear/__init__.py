"""Linear layers on a CPU, each through the kernel that is fastest on this machine."""

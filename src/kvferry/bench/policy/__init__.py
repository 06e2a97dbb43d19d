"""`kvferry bench policy`: ferry against the baselines, in the simulator."""

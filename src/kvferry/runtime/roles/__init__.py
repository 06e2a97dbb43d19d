"""What a process does to play each role."""

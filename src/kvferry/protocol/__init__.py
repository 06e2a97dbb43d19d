"""What all roles agree on: messages, block keys, errors, cost profiles and the engine interface."""

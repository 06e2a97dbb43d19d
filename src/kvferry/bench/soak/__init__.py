"""A live cluster under load and faults for a long time, with every answer checked."""

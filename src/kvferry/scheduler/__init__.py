"""The scheduler's decisions: where each request runs, and when it moves."""

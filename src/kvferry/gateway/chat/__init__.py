"""From a chat request to its prompt, its grammar and its output parser."""

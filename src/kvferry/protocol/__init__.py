"""What roles exchange: messages, control calls, events, block hashes and errors."""

"""The benchmarks and the soak, each with its command. A server never imports them."""

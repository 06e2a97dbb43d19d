"""An instance's decisions: what it holds, for whom, and until when."""

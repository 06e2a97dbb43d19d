"""`kvferry check`: `trials` disturbs real requests, and `verdicts` judges what it saw."""

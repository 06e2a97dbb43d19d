"""The soak of roles that stand alone, which it starts and restarts as Kubernetes would."""

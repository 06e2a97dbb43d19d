"""`--runtime ray`. Ray itself is imported only then."""

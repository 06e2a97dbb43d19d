"""Reading what users write: files, typed values and plug-in classes."""

"""The build puts a folder here for each target, with its compiled module."""

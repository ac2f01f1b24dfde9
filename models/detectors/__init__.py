"""The detectors, one file for each family."""

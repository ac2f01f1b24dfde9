"""Times the operators, the tower and whole detectors beside their peers."""

"""Judges results against the goals, and turns them into tables and charts."""

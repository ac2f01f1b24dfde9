"""Training on Lightning: the recipe, the loop's parts, and the folder that a run writes."""

"""The Lightning modules, and the run that ties everything together."""

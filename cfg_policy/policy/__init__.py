"""Raw observations in, actions in the robot's units out."""

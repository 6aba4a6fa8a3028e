"""The controller and its runtimes."""

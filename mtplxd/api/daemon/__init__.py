"""What the routes share: the models, the settings in force, and the worker threads."""

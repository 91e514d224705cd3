"""The routes: the application, and the handlers with the paths that they answer."""

"""The kvkeep service: routes, session store, metrics and command line. It has no public Python interface."""

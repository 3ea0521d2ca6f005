"""`load`: what a running deployment can carry."""

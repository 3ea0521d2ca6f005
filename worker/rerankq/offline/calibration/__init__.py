"""`rerankq calibrate`: makes scores mean what they say, and finds the floor."""

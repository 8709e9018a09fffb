"""Follow a bash script on paper. Nothing in it is executed."""

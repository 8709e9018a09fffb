"""Print a launch's value only under a name that is classified as safe to print."""

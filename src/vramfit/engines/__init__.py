"""The seam that the rest of vramfit sees, and the engines behind it."""

"""The verdict rule, fixes and searches. It sees engines only through the seam."""

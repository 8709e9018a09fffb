"""Words as a typed `Launch`, and back."""

"""The bytes that any engine needs. Pure."""

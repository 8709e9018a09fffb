"""Verdicts as terminal text, JSON, Markdown, JUnit and annotations."""

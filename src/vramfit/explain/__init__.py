"""A startup log as a cause and its fixes."""

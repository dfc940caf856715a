"""The engines, each of which supplies the weighted pass and some operations along rows."""

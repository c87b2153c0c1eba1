"""Users' tables, text and images, and their models."""

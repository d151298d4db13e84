"""Walking and rewriting jaxprs."""

"""Model versions, and pushing them."""

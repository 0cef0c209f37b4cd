"""The pages: rendered here, with nothing fetched from elsewhere."""

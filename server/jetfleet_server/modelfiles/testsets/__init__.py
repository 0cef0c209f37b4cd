"""Read labelled pictures as people keep them."""

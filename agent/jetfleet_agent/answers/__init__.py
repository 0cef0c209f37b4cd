"""What becomes of models' answers: decoded, counted, and reported."""

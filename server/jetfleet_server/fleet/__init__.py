"""What operators and devices can ask of the fleet, as transactions on the database."""

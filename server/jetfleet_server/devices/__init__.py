"""Enrolment, labels, statuses and revocation of devices."""
